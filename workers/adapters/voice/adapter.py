"""The `voice` adapter. A takeover needs only the conversation. The KV cache just saves time."""

from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

from stayline import (
    Adapter,
    CacheContext,
    Capabilities,
    Chunk,
    CloseContext,
    LoadContext,
    ResponseContext,
    SessionContext,
    SnapshotContext,
    Text,
    TranscriptionContext,
)
from workers.adapters.prefetch import prefetch
from workers.adapters.voice.loading import Replicas, load_stages, release_memory
from workers.adapters.voice.options import parse_options
from workers.adapters.voice.pipeline import Pipeline
from workers.adapters.voice.settings import applied_settings, forget_warnings
from workers.adapters.voice.stages import INPUT_FORMAT, Chat, Stage

_Stage = TypeVar("_Stage", bound=Stage)


class Voice(Adapter):
    def __init__(self, **options: Any) -> None:
        self._options = parse_options(options)
        self.capabilities = Capabilities(
            input_format=INPUT_FORMAT,
            continues_responses=True,
            transcribes=True,
            out_of_band=True,
            settings=applied_settings(self._options),
        )
        self._replicas = Replicas()
        self._calls: Counter[Stage] = Counter()
        self._step_timeout = 60.0

    async def load(self, context: LoadContext) -> None:
        self._step_timeout = context.step_timeout
        self._replicas = await load_stages(self._options, context.slots, waits=True)

    async def sleep(self, context: LoadContext) -> int:
        stages, self._replicas = self._replicas.all, Replicas()
        self._calls.clear()
        freed = 0
        while stages:
            freed += await stages.pop().stop()
        await release_memory()
        return freed

    async def wake(self, context: LoadContext) -> None:
        # An operator waits for this method, so a server that is down gives an error.
        self._replicas = await load_stages(self._options, context.slots, waits=False)

    async def check_health(self) -> None:
        for stage in self._replicas.all:
            stage.check_health(self._step_timeout)

    async def on_open(self, context: SessionContext) -> None:
        transcribers, chats, speakers, failure_speech = self._replicas
        stages = self._pick(transcribers), self._pick(chats), self._pick(speakers)
        self._calls.update(stages)
        context.session.state = Pipeline(stages, self._options, failure_speech)

    def _pick(self, replicas: Sequence[_Stage]) -> _Stage:
        """Return the replica that serves the fewest sessions."""
        return min(replicas, key=self._calls.__getitem__)

    @property
    def _heartbeat_seconds(self) -> float:
        """Waiting for a busy stage is not a hang. `check_health` and timeouts find real hangs."""
        return min(self._step_timeout / 4, 1)

    async def transcribe(self, context: TranscriptionContext) -> AsyncIterator[str]:
        transcript = context.session.state.transcribe(context)
        async with aclosing(
            prefetch(transcript, heartbeat=(self._heartbeat_seconds, ""))
        ) as pieces:
            async for piece in pieces:
                yield piece

    async def respond(self, context: ResponseContext) -> AsyncGenerator[Chunk]:
        answer = context.session.state.respond(context)
        heartbeat = self._heartbeat_seconds, [Text("")]
        async with aclosing(prefetch(answer, limit=1, heartbeat=heartbeat)) as groups:
            async for group in groups:
                # Nothing is awaited within a group, so one commit can store all its chunks.
                for chunk in group:
                    yield chunk

    async def export_cache(self, context: SnapshotContext) -> AsyncIterator[bytes]:
        chat: Chat = context.session.state.chat
        async for part in chat.export_cache(context.session.id, context.max_bytes):
            yield part

    async def import_cache(self, context: CacheContext) -> None:
        await context.session.state.chat.import_cache(context.session.id, context.parts)

    async def on_close(self, context: CloseContext) -> None:
        pipeline, context.session.state = context.session.state, None
        forget_warnings(context.session.id)
        if pipeline is not None:
            self._calls.subtract(pipeline.stages)
            for stage in pipeline.stages:
                stage.forget(context.session.id)
