"""An adapter that takes its transcripts from a call's labels, and notes when it could answer."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from bench.turns.calls import LabelledCall
from stayline import (
    Adapter,
    Audio,
    AudioFormat,
    Capabilities,
    Chunk,
    InputContext,
    ResponseContext,
    SessionContext,
    TranscriptionContext,
)


@dataclass
class _Listening:
    call: LabelledCall
    position: float = 0
    turn_start: float = 0


class Labels(Adapter):
    """The session's metadata names the call's file, and the file in which to list the turns."""

    capabilities = Capabilities(transcribes=True)

    async def on_open(self, context: SessionContext) -> None:
        session = context.session
        session.state = _Listening(LabelledCall.read(Path(session.settings.metadata["call"])))

    async def on_input(self, context: InputContext) -> None:
        state: _Listening = context.session.state
        if isinstance(context.input, Audio):
            state.position += context.input.seconds
        # Let `transcribe` run before the next frame, so that it takes no time on the call's clock.
        await asyncio.sleep(0)

    async def should_respond(self, context: InputContext) -> bool:
        state: _Listening = context.session.state
        with Path(context.session.settings.metadata["turns"]).open("a") as turns:
            print(state.turn_start, state.position, file=turns)
        return False

    async def transcribe(self, context: TranscriptionContext) -> AsyncIterator[str]:
        state: _Listening = context.session.state
        call = state.call
        # Every call has noise, so a turn's bytes occur only once in it.
        start = call.format.seconds(call.audio.data.index(context.audio.data))
        state.turn_start = start
        yield call.transcript(start, start + context.audio.seconds)

    async def respond(self, context: ResponseContext) -> AsyncIterator[Chunk]:
        """Speak until the response is cancelled."""
        yield Audio(bytes(960), AudioFormat(), "Well")
        await asyncio.Event().wait()
