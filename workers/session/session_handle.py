"""The `Session` that an adapter holds. Each action changes the state at once, like a command."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from broker.sessions.claim import Claim
from stayline import Item, Pool, Settings, StaylineError
from workers.pools.call_pools import CallPools
from workers.session.commit_builder import CommitBuilder


class SessionHandle:
    def __init__(
        self, commits: CommitBuilder, claim: Claim, wake: Callable[[], None], pools: CallPools
    ) -> None:
        self.pools = pools
        self.id = claim.session_id
        self.model = claim.lease.model
        self.state: Any = None
        self.snapshots_in: asyncio.Task[Any] | None = None
        """The command loop's task, if the adapter takes snapshots."""
        self.snapshot_requests: list[asyncio.Event] = []
        self._commits = commits
        self._dialogue = commits.dialogue
        self._actions = commits.dialogue.actions
        self._claim = claim
        self._wake = wake
        self._is_stopped = False

    @property
    def settings(self) -> Settings:
        return self._dialogue.state.settings

    @property
    def conversation(self) -> Sequence[Item]:
        return self._dialogue.conversation.finished

    def pool(self, name: str, *, sticky: bool = False, timeout: float = 5) -> Pool:
        return self.pools.get(name, sticky, timeout)

    def create_response(
        self, *, text: str | None = None, instructions: str | None = None, once: str | None = None
    ) -> None:
        self._act(self._actions.request, text, instructions, once)

    def cancel_response(self) -> None:
        self._act(self._actions.cancel_response)

    def speech_started(self) -> None:
        self._act(self._actions.speech_started)

    def speech_stopped(self, transcript: str = "") -> None:
        self._act(self._actions.speech_stopped, transcript)

    def add_item(self, item: Item) -> None:
        self._act(self._actions.add_item, item)

    def hang_up(self, reason: str = "agent_hangup") -> None:
        self._act(self._actions.hang_up, reason)

    def _act(self, action: Callable[..., None], *arguments: object) -> None:
        # This raises in another thread, where a change could corrupt the session.
        asyncio.get_running_loop()
        if self._claim.loss is None:
            action(*arguments)
            self._commits.checkpoint_soon()
            self._claim.writer.commit_now()
            self._wake()

    async def checkpoint(self) -> None:
        if self.snapshots_in is not None and not self._is_stopped:
            self.snapshot_requests.append(taken := asyncio.Event())
            self._wake()
            # The loop is waiting for a hook that runs in its own task, and takes the snapshot next.
            if asyncio.current_task() is not self.snapshots_in:
                await taken.wait()
        self._commits.checkpoint_soon()
        self._claim.writer.commit_now()
        await self._claim.writer.wait_until_stored()
        if self._is_stopped or self._claim.writer.stopped:
            raise StaylineError("session_closed", "The session has ended or has left this worker")

    def answer_snapshot_requests(self, requests: list[asyncio.Event]) -> None:
        del self.snapshot_requests[: len(requests)]
        for request in requests:
            request.set()

    def on_stop(self) -> None:
        self._is_stopped = True
        self.answer_snapshot_requests(self.snapshot_requests[:])
