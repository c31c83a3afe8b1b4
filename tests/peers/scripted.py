"""An adapter whose answer depends only on how often the caller has spoken."""

import asyncio
import json
import random

from stayline import Adapter, Audio, AudioFormat, Capabilities, FunctionCall, InputTranscript

FORMAT = AudioFormat("pcm16", 24_000)
WORD_MS = 200
WORD_BYTES = FORMAT.byte_count(WORD_MS / 1000)
TURNS = ("greeting", "plain", "endless", "long", "tool", "takeover", "drain")
WORDS_BEFORE_STALL = 2


def words(turn):
    # Answers that a test interrupts must play for longer than any of the test's waits.
    return [f"{turn}{index} " for index in range(160 if turn in ("endless", "long") else 4)]


def sound(words):
    return b"".join(random.Random(word).randbytes(WORD_BYTES) for word in words)


class Scripted(Adapter):
    """Prints each response's context. With `stalls`, it stops in mid-answer until it is killed."""

    capabilities = Capabilities(continues_responses=True)

    def __init__(self, stalls: bool = False, turns: str = ",".join(TURNS), pause: float = 0):
        self._stalls = stalls
        self._turns = turns.split(",")
        self._pause = pause

    async def respond(self, context):
        spoken = [i for i in context.history if i.role == "user" and i.modality == "audio"]
        turn, done = self._turns[len(spoken)], context.progress.audio_bytes // WORD_BYTES
        print(json.dumps({"saw": turn, "value": _given(context)}), flush=True)
        if spoken and not spoken[-1].text:
            yield InputTranscript(spoken[-1].id, f"question {len(spoken)}")
        if turn == "tool" and context.history[-1].role != "tool":
            yield FunctionCall("weather", '{"city": "Oslo"}')
            return
        for index, word in enumerate(words(turn)[done:], done):
            if self._stalls and (turn, index) == ("takeover", WORDS_BEFORE_STALL):
                await asyncio.Event().wait()
            await asyncio.sleep(self._pause if index else 0)
            yield Audio(sound([word]), FORMAT, word)
        if turn == "endless":
            await asyncio.Event().wait()


def _given(context):
    return {
        "response_id": context.response_id,
        "instructions": context.instructions,
        "tools": [tool.name for tool in context.tools],
        "continues": context.progress.transcript,
        "history": [
            {
                "role": item.role,
                "text": item.text,
                "status": item.status,
                "played_ms": item.played_ms,
                "call_id": item.call.call_id if item.call else item.call_id,
            }
            for item in context.history
        ],
    }
