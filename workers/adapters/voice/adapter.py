"""The `voice` adapter. A takeover needs only the conversation. The KV cache just saves time."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

import structlog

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
    StaylineError,
    Text,
    TranscriptionContext,
)
from workers.adapters.prefetch import heartbeat_seconds, prefetch
from workers.adapters.voice.loading import Replicas, load_stages, record, release_memory
from workers.adapters.voice.options import StageName, parse_options
from workers.adapters.voice.pipeline import Pipeline
from workers.adapters.voice.pooled import PooledChat, PooledSpeaker, PooledTranscriber
from workers.adapters.voice.settings import applied_settings, forget_warnings
from workers.adapters.voice.stages import INPUT_FORMAT, Chat, NoStage, Stage

_log = structlog.get_logger()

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
        self._own_stages: Sequence[StageName] = [
            name for name in ("stt", "tts", "chat") if not getattr(self._options, f"{name}_pool")
        ]
        self._recording: asyncio.Task[None] | None = None
        self._replicas = Replicas()
        self._calls: Counter[Stage] = Counter()
        self._step_timeout = 60.0

    async def load(self, context: LoadContext) -> None:
        self._step_timeout = context.step_timeout
        self._replicas = await load_stages(
            self._own_stages, self._options, context.slots, waits=True
        )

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
        self._replicas = await load_stages(
            self._own_stages, self._options, context.slots, waits=False
        )

    async def check_health(self) -> None:
        for stage in self._replicas.all:
            stage.check_health(self._step_timeout)

    async def on_open(self, context: SessionContext) -> None:
        transcribers, chats, speakers, failure_speech = self._replicas
        session, options = context.session, self._options
        pool = partial(session.pool, timeout=options.pool_timeout)
        stt, chat, tts = options.stt_pool, options.chat_pool, options.tts_pool
        stages = (
            PooledTranscriber(pool(stt)) if stt else self._pick(transcribers),
            # A call stays with the worker that has its KV cache.
            PooledChat(pool(chat, sticky=True)) if chat else self._pick(chats),
            PooledSpeaker(pool(tts)) if tts else self._pick(speakers),
        )
        self._calls.update(stages)
        session.state = pipeline = Pipeline(stages, options, failure_speech)
        self._record_if_missing(pipeline)

    def _pick(self, replicas: Sequence[_Stage]) -> _Stage | NoStage:
        """Return the replica that serves the fewest sessions."""
        return min(replicas, key=self._calls.__getitem__, default=NoStage())

    def _record_if_missing(self, pipeline: Pipeline) -> None:
        """Have the speech pool say the failure sentence. Only a call can use a pool."""
        is_missing = pipeline.failure_sentence and self._replicas.failure_speech is None
        if is_missing and (self._recording is None or self._recording.done()):
            self._recording = asyncio.create_task(self._record(pipeline))

    async def _record(self, pipeline: Pipeline) -> None:
        try:
            speech = await record(pipeline.speaker, pipeline.failure_sentence)
        except (StaylineError, ValueError) as error:
            _log.warning("cannot make the audio of failure_sentence yet", cause=str(error))
        else:
            pipeline.failure_speech = speech
            self._replicas = self._replicas._replace(failure_speech=speech)

    @property
    def _heartbeat_seconds(self) -> float:
        """Waiting for a busy stage is not a hang. `check_health` and timeouts find real hangs."""
        return heartbeat_seconds(self._step_timeout)

    async def transcribe(self, context: TranscriptionContext) -> AsyncIterator[str]:
        transcript = context.session.state.transcribe(context)
        async with aclosing(
            prefetch(transcript, heartbeat=(self._heartbeat_seconds, ""))
        ) as pieces:
            async for piece in pieces:
                yield piece

    async def respond(self, context: ResponseContext) -> AsyncGenerator[Chunk]:
        pipeline: Pipeline = context.session.state
        pipeline.failure_speech = self._replicas.failure_speech
        self._record_if_missing(pipeline)
        answer = pipeline.respond(context)
        heartbeat: tuple[float, list[Chunk]] = self._heartbeat_seconds, [Text("")]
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
            self._calls -= Counter(pipeline.stages)
            for stage in pipeline.stages:
                stage.forget(context.session.id)
