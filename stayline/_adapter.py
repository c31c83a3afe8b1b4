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
    TranscriptionContext,
)
from stayline._conversation import Capabilities, Chunk


class Adapter(ABC):
    """The base class for connecting a model to Stayline. Only `respond` is required.

    A worker creates one instance for all its sessions, so keep per-session state in
    `context.session.state`. Each `-o key=value` option is converted to its annotated type and
    passed to the constructor as a keyword argument.

    Methods run on the worker's event loop, so move computation and blocking calls to a thread.
    """

    capabilities: Capabilities = Capabilities()
    version: str = ""
    """The adapter's own version, which `stayline workers list` shows."""
    snapshot_version: int = 1
    """Increase this when `restore` can no longer read older snapshots."""

    async def load(self, context: LoadContext) -> None:
        """Load the model. The worker claims no sessions until this method returns."""

    async def sleep(self, context: LoadContext) -> int:
        """Free the device's memory and return the number of bytes freed.

        Called when an operator puts the worker to sleep. No session is open at that time.
        """
        return 0

    async def wake(self, context: LoadContext) -> None:
        """Make the model ready to serve again after `sleep`."""

    async def check_health(self) -> None:
        """Raise `EngineDead` while the model cannot serve any session. Called every 0.25 s."""

    async def on_open(self, context: SessionContext) -> None:
        """Set up a new session, or a session that has moved here without a usable snapshot.

        An exception ends the session.
        """

    async def on_settings(self, context: SessionContext) -> None:
        """Called after the client changes `context.session.settings`, and after `restore`."""

    async def on_input(self, context: InputContext) -> None:
        """Called for each audio frame and item, in order. Later input waits for this method."""

    def transcribe(self, context: TranscriptionContext) -> AsyncIterator[str]:
        """Yield the transcript of one turn in pieces. Write this method as an async generator.

        Called only if `capabilities.transcribes`, for one turn of a session at a time. It may run
        while `respond` does. A response waits for the transcripts of its history.

        An exception costs only this turn's transcript. During long work, yield `""` regularly.
        """
        raise NotImplementedError

    async def should_respond(self, context: InputContext) -> bool:
        """Return whether to start a response to `context.input`.

        Called when the user's turn ends and a response is requested. For a proactive adapter,
        called instead for each live frame or item that no response is reading.
        """
        return True

    @abstractmethod
    def respond(self, context: ResponseContext) -> AsyncIterator[Chunk]:
        """Yield the chunks of one response. Write this method as an async generator.

        An interruption cancels the generator. An exception fails the response as `engine_error`,
        and the client sees the exception's text. Raise `StaylineError` to choose code and message.

        If no chunk comes within `--step-timeout`, the worker treats the model as hung. During long
        work, yield `Text("")` regularly. It sends nothing to the client.
        """

    async def on_interrupt(self, context: InterruptContext) -> None:
        """Called when a response is cancelled. Stop the response's work outside `respond`."""

    async def on_playback(self, context: PlaybackContext) -> None:
        """Called when the client reports how much of a response it has played."""

    async def snapshot(self, context: SnapshotContext) -> bytes | None:
        """Return the session state that cannot be rebuilt from the conversation, or `None`.

        The next worker passes these bytes to `restore`. A snapshot that is larger than
        `context.max_bytes` is discarded.
        """
        return None

    async def restore(self, context: RestoreContext) -> None:
        """Set up a session from `context.snapshot`, in place of `on_open`.

        `on_input` then receives all input since the snapshot. If this method raises, the worker
        calls `on_open` instead.
        """
        raise NotImplementedError

    async def export_cache(self, context: SnapshotContext) -> AsyncIterator[bytes]:
        """During a drain, yield large state that is slow to rebuild, such as a KV cache.

        Delivery is not guaranteed, so the next worker must be able to continue without the cache.
        """
        return
        yield

    async def import_cache(self, context: CacheContext) -> None:
        """Load the parts that `export_cache` yielded on the previous worker.

        Called after `on_open` or `restore`, if a cache has arrived. If this method raises, the
        session continues.
        """

    async def on_close(self, context: CloseContext) -> None:
        """Free the session's resources. Called once, when the session ends or moves away."""
