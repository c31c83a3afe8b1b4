"""A client socket's side of a session. It appends commands and reads events."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from broker.logs.command_writer import CommandWriter
from broker.schema import messages
from broker.schema.entries import as_json
from broker.schema.lease import Activity, Lease, Played
from broker.sessions.lease_holder import LeaseHolder, Loss, ShardServices
from stayline import StaylineError

# A client may acknowledge every event. Redis is told at most this often.
_ACK_INTERVAL = 0.5
# After a crash, the caller hears again what was played since the position was last stored.
_PLAYBACK_INTERVAL = 0.2


class Attachment(LeaseHolder):
    writer: CommandWriter

    def __init__(self, services: ShardServices, lease: Lease, cursor: int, token: str) -> None:
        writer = CommandWriter(
            self, lease, services.shard, services.commits, services.buffers, services.store
        )
        super().__init__(services, lease, writer, cursor)
        self.resume_token = token
        self.events_confirmed = 0
        """If the gateway plays the audio: the last other event that counts as received."""
        self._received = self._acknowledged = lease.events_acked
        self._acknowledging = self._client_acks = False
        self._played: Played | None = None
        self._played_stored: Played | None = None

    def listen(
        self, deliver: Callable[[int, list[str]], None], on_loss: Callable[[Loss], None]
    ) -> None:
        """Start delivering events as JSON. `on_loss` is called once, after the last."""
        self.listen_decoded(lambda first, events: deliver(first, [*map(as_json, events)]), on_loss)

    def _still_held(self, lease: Lease) -> bool:
        self.writer.is_turn_based = lease.turn_based
        return super()._still_held(lease)

    @property
    def backlog(self) -> int:
        """An upper bound on the bytes of commands that the worker has not applied."""
        return self.writer.backlog

    @property
    def on_stored(self) -> Callable[[int], None] | None:
        """A callback, which gets the `client_seq` of each write once Redis has stored it."""
        return self.writer.on_stored

    @on_stored.setter
    def on_stored(self, callback: Callable[[int], None] | None) -> None:
        self.writer.on_stored = callback

    @property
    def unstored_bytes(self) -> int:
        return self.writer.unstored_bytes

    def append(
        self,
        command: str | None,
        *,
        client_seq: int = 0,
        activity: Activity = "signal",
        close_reason: str | None = None,
    ) -> None:
        """Queue a command for the worker. With no command, only `client_seq` is recorded.

        A `close_reason` starts the deadline at which the session ends, whatever the worker does.
        """
        self.writer.append(command, client_seq, activity, close_reason)

    async def touch(self, activity: Activity) -> None:
        """Record the client's activity. This also invalidates its previous resume token."""
        call = messages.Touch(session=self.session_id, fence=self.fence, activity=activity)
        if (await self._services.store.attempt(call)).outcome != "ok":
            self.catch_up()

    def retire_old_token(self) -> None:
        """Invalidate the previous resume token in the background."""
        # Storing a command has the same effect.
        if not self.writer.unsent:
            self._spawn(self._touch_until_stored)

    async def _touch_until_stored(self) -> None:
        while self.loss is None:
            with suppress(StaylineError):
                return await self.touch("attach")
            await asyncio.sleep(_ACK_INTERVAL)

    def acknowledge(self, number: int, *, by_client: bool = False) -> None:
        """Record that the client has the events up to `number`, so that Redis may trim them."""
        if by_client and not self._client_acks:
            self._client_acks = True
            self._spawn(self._store_first_ack)
        if number > self._received:
            self._received = number
            self._store_acks_soon()

    def acknowledge_playback(self, played: Played) -> None:
        """Record how much audio the caller has heard, so that the next gateway goes on there."""
        if played != self._played:
            self._played = played
            self._store_acks_soon()

    async def store_playback(self) -> None:
        """Store the playback position now, if it has changed."""
        if self._played != self._played_stored:
            await self._store_ack()

    async def _store_first_ack(self) -> None:
        """Tell Redis at once that this client can resume, so that no new call takes its slot."""
        call = messages.Acknowledge(
            session=self.session_id, fence=self.fence, cursor=0, by_client=True
        )
        with suppress(StaylineError):
            await self._services.store.attempt(call)

    def _store_acks_soon(self) -> None:
        if not self._acknowledging:
            self._acknowledging = True
            self._spawn(self._store_acks)

    async def _store_acks(self) -> None:
        while self.loss is None and (
            self._acknowledged < self._received or self._played != self._played_stored
        ):
            await asyncio.sleep(_ACK_INTERVAL if self._played is None else _PLAYBACK_INTERVAL)
            with suppress(StaylineError):
                await self._store_ack()
        self._acknowledging = False

    async def _store_ack(self) -> None:
        call = messages.Acknowledge(
            session=self.session_id, fence=self.fence, cursor=self._received, played=self._played
        )
        call.by_client, call.confirmed = self._client_acks or None, self.events_confirmed or None
        # If Redis has lost these events, try again after the worker has resent them.
        if (await self._services.store.attempt(call)).outcome != "cursor_ahead":
            self._acknowledged, self._played_stored = call.cursor, call.played

    def restate(self) -> None:
        super().restate()
        self._acknowledged, self._played_stored = 0, None
        self._store_acks_soon()
