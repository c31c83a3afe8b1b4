"""Spoken calls to `voice` on three pools, whose stages use one scripted server."""

import asyncio
import base64
import json
import re
from contextlib import suppress

import aiohttp
from aiohttp import web

from tests.chaos.caller import append
from tests.chaos.sockets import SOCKET_ERRORS
from tests.chaos.stock_callers import StockCaller
from tests.support.openai_server import delta, wav
from tests.support.sound import noise
from tests.support.wire import DELTA

_WAV_HEADER = 44
_BYTES_PER_TENTH = 4800


def answer_to(tenths):
    return f"You spoke for {tenths} tenths. That is noted. Nothing is said twice. This is the end."


def _transcribe(body):
    samples, rate = body["file"]
    return web.json_response({"text": f"{round(10 * len(samples) / rate)} tenths"})


class _Pause(asyncio.Event):
    async def wait(self):
        await asyncio.sleep(0.05)


def _chat(body):
    """Answer slowly, and go on after any part of the answer that the request already has."""
    *earlier, last = body["messages"]
    is_continued = "tenths" not in last["content"] and "understood" not in last["content"]
    said = earlier[-1]["content"] if is_continued and len(earlier) > 2 else ""
    question = (earlier[-2] if said else last)["content"]
    tenths = (re.findall(r"\d+", question) or ["no"])[-1]
    words = re.findall(r"\s*\S+", answer_to(tenths).removeprefix(said))
    return [*(one for word in words for one in (delta(content=word), _Pause())), delta("stop")]


def _speak(body):
    speech = wav(body["input"])
    return [speech[:2000], _Pause(), speech[2000:]]


RULES = {"transcriptions": _transcribe, "completions": _chat, "speech": _speak}


class PoolCaller(StockCaller):
    """A GA client behind the sidecar. The length of its speech decides each answer."""

    model = "voice"
    workload = "pools"

    async def run(self):
        url = f"{self._world.sidecar.realtime_url}?model=voice"
        try:
            socket = await self._world.http.ws_connect(url)
        except SOCKET_ERRORS:
            return
        async with socket:
            self._begin((await socket.receive_json())["session"]["id"])
            session = {"type": "realtime", "audio": {"input": {"turn_detection": None}}}
            await _send(socket, {"type": "session.update", "session": session})
            turns, ending = [], None
            for _ in range(self._random.randint(2, 5)):
                turns.append(turn := {"tenths": self._random.randint(3, 9)})
                if (ending := await self._take_turn(socket, turn)) is not None:
                    break
        self._end("client_close" if ending is None else ending, turns=turns)

    async def _take_turn(self, socket, turn):
        """Fill in `turn`. If the call ends first, return the reason."""
        speech = base64.b64encode(noise(turn["tenths"] * _BYTES_PER_TENTH)).decode()
        commit, create = {"type": "input_audio_buffer.commit"}, {"type": "response.create"}
        await _send(socket, append(speech), commit, create)
        sentences, audio = [], b""
        while (message := await socket.receive()).type is aiohttp.WSMsgType.TEXT:
            event = json.loads(message.data)
            if event["type"] == DELTA:
                audio += base64.b64decode(event["delta"])
            elif event["type"] == "response.output_audio_transcript.delta":
                sentences.append(event["delta"])
            elif event["type"] == "response.done":
                error = (event["response"].get("status_details") or {}).get("error") or {}
                whole = b"".join(wav(sentence.strip())[_WAV_HEADER:] for sentence in sentences)
                turn |= {
                    "status": error.get("code") or event["response"]["status"],
                    "text": "".join(sentences),
                    "audio": "whole" if audio == whole else whole.startswith(audio) and "cut",
                }
                return None
        return message.extra or "socket_closed"


async def _send(socket, *events):
    with suppress(*SOCKET_ERRORS):
        for event in events:
            await socket.send_json(event)
