"""A worker's side of a session for one term. It reads commands and commits events."""

from collections.abc import Callable
from contextlib import suppress

from broker.backends.reader import BackendReader
from broker.logs.event_writer import EventWriter
from broker.logs.reader import Deliver
from broker.schema.lease import Lease, milliseconds
from broker.schema.messages import ClearBlame, LetGo
from broker.sessions.cache_transfer import CacheTransfer
from broker.sessions.lease_holder import LeaseHolder, Loss, ShardServices
from stayline import StaylineError


class Claim(LeaseHolder):
    writer: EventWriter

    def __init__(self, services: ShardServices, lease: Lease, queued_ms: int) -> None:
        writer = EventWriter(
            self, lease, services.shard, services.commits, services.buffers, services.store
        )
        super().__init__(services, lease, writer, cursor=lease.commands_checkpointed)
        self.queued_ms = queued_ms
        self.clears_blame = True
        """Whether to clear the session's crash record on finding that the lease was taken away."""
        self.cache = CacheTransfer(services.store, lease.id, self.fence)
        self.backends = BackendReader(services.store, lease.id, self.fence, self._spawn)
        writer.on_backends_changed = self.backends.notify_gateways
        if lease.has_backends:
            self.backends.read_soon()

    def on_backends_changed(self) -> None:
        self.backends.read_soon()

    def _lose(self, loss: Loss) -> None:
        self.backends.stop()
        super()._lose(loss)

    def listen(self, deliver: Deliver, on_loss: Callable[[Loss], None]) -> None:
        self.listen_decoded(deliver, on_loss)
        self.writer.commands = self._reader

    async def load_checkpoint(self) -> dict[str, str]:
        return await self._services.store.checkpoint(self.session_id)

    async def load_audio(self, first: int, last: int) -> dict[int, bytes]:
        return await self._services.store.logged_audio(self.session_id, first, last)

    async def wait_for_room(self, max_unacknowledged: int) -> None:
        """Wait until the next commit has room, and the client is not too far behind."""
        await self.writer.wait_until_taken()
        await self.wait_under(max_unacknowledged)

    def _still_held(self, lease: Lease) -> bool:
        is_held = super()._still_held(lease)
        if not is_held and self.clears_blame and lease.crashes:
            # This worker was declared dead but did not crash, so its sessions are not to blame.
            self._spawn(self._clear_blame)
        return is_held

    async def _clear_blame(self) -> None:
        with suppress(StaylineError):
            call = ClearBlame(session=self.session_id, term=self.fence.number)
            await self._services.store.attempt(call, self.lease.route)

    async def _let_go(self, call: LetGo) -> None:
        self.clears_blame = False
        await super()._let_go(call)

    async def give_up_as_hung(self, step_timeout: float) -> None:
        """Release a session whose step timed out. A second timeout in a row ends the session."""
        waited = milliseconds(step_timeout)
        await self._let_go(LetGo(session=self.session_id, fence=self.fence, hung_for_ms=waited))

    async def give_up_as_crashed(self) -> None:
        """Release a session whose model died. This counts against the session as a crash."""
        await self._let_go(LetGo(session=self.session_id, fence=self.fence, crashed=True))
