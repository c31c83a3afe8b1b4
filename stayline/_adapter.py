"""The interface between the session runtime and a model."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from stayline._contexts import (
    CacheContext,
    CloseContext,
    InputContext,
    InterruptContext,
    LoadContext,
    PlaybackContext,
    ResponseContext,
    RestoreContext,
    SessionContext,
    SnapshotContext,
)
from stayline._conversation import Capabilities, Chunk


class Adapter(ABC):
    """A model behind the broker. Only `respond` is required.

    A worker makes one instance for all its sessions, passing each `-o key=value` as a keyword
    argument of the annotated type. Methods run on the worker's event loop, so send whatever
    computes or blocks to a thread.
    """

    capabilities: Capabilities = Capabilities()
    snapshot_version: int = 1
    """Raise it when `restore` can no longer read older snapshots."""

    async def load(self, context: LoadContext) -> None:
        """Load the model. The worker claims no session until this returns."""

    async def sleep(self, context: LoadContext) -> int:
        """Release the device's memory, and return how many bytes that freed. No session is open."""
        return 0

    async def wake(self, context: LoadContext) -> None:
        """Undo `sleep`."""

    async def check_health(self) -> None:
        """Raise `EngineDead` while the model can serve nobody. Asked a few times a second."""

    async def on_open(self, context: SessionContext) -> None:
        """A session starts here: a new one, or one taken over without a usable snapshot."""

    async def on_settings(self, context: SessionContext) -> None:
        """The client has changed `context.session.settings`."""

    async def on_input(self, context: InputContext) -> None:
        """A frame or an item has arrived. Later input waits until this returns."""

    async def should_respond(self, context: InputContext) -> bool:
        """Decide whether to answer this input.

        Asked at a commit that wants a response. A proactive adapter is asked instead about each
        piece of live input that no response is reading.
        """
        return True

    @abstractmethod
    def respond(self, context: ResponseContext) -> AsyncIterator[Chunk]:
        """Yield one response. Write it as an async generator; an interruption cancels it."""

    async def on_interrupt(self, context: InterruptContext) -> None:
        """A response was cancelled. Stop any work of it that runs outside `respond`."""

    async def on_playback(self, context: PlaybackContext) -> None:
        """The client has reported how much of an answer it has played."""

    async def snapshot(self, context: SnapshotContext) -> bytes | None:
        """Save the state of a session that cannot be rebuilt from its conversation."""
        return None

    async def restore(self, context: RestoreContext) -> None:
        """Take a session over from a snapshot. If this raises, `on_open` is called instead."""
        raise NotImplementedError

    async def export_cache(self, context: SnapshotContext) -> AsyncIterator[bytes]:
        """In a drain, yield state that is large and that the next worker can also do without."""
        return
        yield

    async def import_cache(self, context: CacheContext) -> None:
        """Follows `on_open` or `restore` if a cache has come. If this raises, the call goes on."""

    async def on_close(self, context: CloseContext) -> None:
        """The session has left this worker. Called once: free all that it holds."""
