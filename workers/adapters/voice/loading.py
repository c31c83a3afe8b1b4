"""Builds and warms up the configured stages. torch is imported only if a stage needs it."""

import asyncio
import ctypes
import gc
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import structlog
from msgspec.structs import replace

from stayline import Audio, StaylineError
from workers.adapters.voice.options import Options, StageName
from workers.adapters.voice.remote import remote_stage
from workers.adapters.voice.remote.failures import ServersFailed
from workers.adapters.voice.sentences import SentenceSplitter
from workers.adapters.voice.spoken_text import spoken_text
from workers.adapters.voice.stages import TEST_PHRASE, Chat, Speaker, Stage, Transcriber

_log = structlog.get_logger()

_T = TypeVar("_T")

_FIRST_WAIT, _MAX_WAIT = 0.25, 5.0


class Replicas(NamedTuple):
    transcribers: Sequence[Transcriber] = ()
    chats: Sequence[Chat] = ()
    speakers: Sequence[Speaker] = ()
    failure_speech: Audio | None = None
    """Made while loading, because the speech stage may be the one that fails."""

    @property
    def all(self) -> list[Stage]:
        return [*self.transcribers, *self.chats, *self.speakers]


async def load_stages(
    names: Sequence[StageName], options: Options, slots: int, *, waits: bool
) -> Replicas:
    """With `waits`, wait for a stage whose servers are all down. A wrong option still fails."""
    built: dict[StageName, list[Any]] = {"stt": [], "tts": [], "chat": []}
    speech = None
    try:
        # Load remote stages first, so that a bad URL fails early. Load a local chat model last,
        # because its KV cache budget depends on the memory that is left.
        for name in sorted(names, key=lambda name: getattr(options, f"{name}_url") is None):
            await _run(name, options, partial(_build, name, options, slots, built[name]), waits)
        if (sentence := (options.failure_sentence or "").strip()) and built["tts"]:
            speech = await _run("tts", options, partial(record, built["tts"][0], sentence), waits)
    except BaseException:
        for stage in (*built["stt"], *built["chat"], *built["tts"]):
            await stage.stop()
        raise
    # The first use of each library builds its tables, which would delay the first caller.
    SentenceSplitter(options.language).add("One. Two")
    spoken_text("One \N{GRINNING FACE}", starts_line=True)
    return Replicas(built["stt"], built["chat"], built["tts"], speech)


async def _build(name: StageName, options: Options, slots: int, replicas: list[Stage]) -> None:
    if getattr(options, f"{name}_url") is None:
        from workers.adapters.voice.local import local_stages

        async for stage in local_stages(name, options, slots):
            replicas.append(stage)
    elif not replicas:
        replicas.append(remote_stage(name, options))
    for stage in replicas:
        await stage.warm_up()


async def record(speaker: Speaker, sentence: str) -> Audio:
    chunks = [chunk async for chunk in speaker.speak(replace(TEST_PHRASE, text=sentence))]
    if not chunks:
        raise ValueError("it made no audio for failure_sentence")
    return Audio(b"".join(chunk.data for chunk in chunks), chunks[0].format, sentence)


async def _run(
    name: StageName, options: Options, step: Callable[[], Awaitable[_T]], waits: bool
) -> _T:
    """Run one step of loading a stage. An error names the stage and the cause."""
    wait = _FIRST_WAIT
    while True:
        try:
            return await step()
        except ModuleNotFoundError as error:
            raise StaylineError(
                "invalid_adapter",
                f"The voice adapter needs {error.name}: install Stayline with its extra `voice`",
            ) from None
        except Exception as error:
            is_down = isinstance(error, StaylineError) and error.retryable
            if not (waits and is_down and getattr(options, f"{name}_url")):
                chosen = f"{name}={model}" if (model := getattr(options, name)) else name
                message = f"Cannot load {chosen}: {_cause(error)}"
                raise StaylineError("invalid_adapter", message) from None
            _log.warning("waiting for a server", stage=name, cause=_cause(error))
        await asyncio.sleep(wait)
        wait = min(wait * 2, _MAX_WAIT)


def _cause(error: Exception) -> str:
    if isinstance(error, ServersFailed):
        return error.for_operator
    return error.message if isinstance(error, StaylineError) else " ".join(str(error).split())


async def release_memory() -> None:
    await asyncio.to_thread(_release_memory)


def _release_memory() -> None:
    # The worker froze all objects when it began serving. Unfreeze them, so the models can be freed.
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    if (torch := sys.modules.get("torch")) is not None:
        torch.cuda.empty_cache()
    # glibc does not return freed memory to the OS unless it is asked to.
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
