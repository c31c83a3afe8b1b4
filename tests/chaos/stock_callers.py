"""The workloads that cannot resume by themselves: a client behind the sidecar, and a phone.

Both send numbered frames to `echo`. Each leaves one record, of the kind `stock_call`.
"""

import asyncio
import base64
import itertools
import json
import random
from contextlib import suppress

import aiohttp

from broker.sessions import phone_calls
from stayline import StaylineError
from tests.chaos.caller import LINK_TIMEOUT, append
from tests.chaos.sockets import SOCKET_ERRORS
from tests.support.phones import FRAME, PROVIDERS, Phone
from tests.support.wire import DELTA

_FRAME_SECONDS = 0.04


class StockCaller:
    model = "echo"

    def __init__(self, world, name):
        self._world = world
        self._random = random.Random(f"{world.seed} {name}")
        self._name = name

    def _begin(self, session, **facts):
        self._record = self._world.history.note(
            "stock_call", name=self._name, workload=self.workload, session=session, **facts
        )

    def _end(self, ending, **facts):
        self._record |= {"ending": ending, "until": self._world.history.now, **facts}


class SidecarCaller(StockCaller):
    """A GA client with one socket, which neither numbers nor acknowledges anything."""

    workload = "sidecar"

    async def run(self):
        try:
            socket = await self._world.http.ws_connect(
                f"{self._world.sidecar.realtime_url}?model=echo"
            )
        except SOCKET_ERRORS:
            return
        async with socket:
            count, numbers, heard = self._random.randint(30, 200), [], []
            self._begin((await socket.receive_json())["session"]["id"], sent=count)
            speaking = asyncio.create_task(self._speak(socket, count))
            ending = "client_close"
            while (message := await socket.receive()).type is aiohttp.WSMsgType.TEXT:
                event = json.loads(message.data)
                numbers += [event["server_event_seq"]] if "server_event_seq" in event else []
                if event["type"] == DELTA:
                    heard.append(int(base64.b64decode(event["delta"])))
                elif (
                    event["type"] == "response.done" and event["response"]["status"] == "completed"
                ):
                    break
            else:
                ending = message.extra
            speaking.cancel()
        self._end(ending, heard=heard, numbers=numbers)

    async def _speak(self, socket, count):
        session = {"type": "realtime", "audio": {"input": {"turn_detection": None}}}
        with suppress(*SOCKET_ERRORS):
            await socket.send_json({"type": "session.update", "session": session})
            for index in range(count):
                await asyncio.sleep(_FRAME_SECONDS)
                await socket.send_json(append(base64.b64encode(b"%32d" % index).decode()))
            await socket.send_json({"type": "input_audio_buffer.commit"})


def _frame(number):
    """Spell a number in the 16 quietest positive samples, so that no speech is detected."""
    return bytes(0xF0 + int(digit, 16) for digit in f"{number:0{FRAME}x}")


def _numbers(audio):
    frames = (audio[start : start + FRAME] for start in range(0, len(audio), FRAME))
    return [int("".join(f"{byte - 0xF0:x}" for byte in frame), 16) for frame in frames]


class PhoneCaller(StockCaller):
    """A provider that dials a random gateway whenever its stream is lost."""

    workload = "phone"

    async def run(self):
        provider = self._random.choice(list(PROVIDERS))
        phone, numbers = Phone(self._world.http, provider, model="echo"), itertools.count()
        phone.microphone = lambda: _frame(next(numbers))
        try:
            if not (await self._dial(phone) and (session := await self._session_of(phone))):
                return
            self._begin(session)
            ending = await self._talk(phone, self._random.randint(100, 400) * FRAME)
            streams = [
                {"received": _numbers(stream.received), "heard": _numbers(stream.heard)}
                for stream in phone.streams
            ]
            self._end(ending, streams=streams)
        finally:
            phone.drop()

    async def _dial(self, phone):
        with suppress(*SOCKET_ERRORS):
            async with asyncio.timeout(LINK_TIMEOUT):
                return await phone.dial(self._random.choice(self._world.gateways).url)

    async def _session_of(self, phone):
        """Wait until the call is recorded. Before that, dialling again opens a new session."""
        name = ("tenant", "default", phone.wire.name, phone.call)
        while not phone.stream.socket.closed:
            with suppress(StaylineError):
                if call := await phone_calls.find(self._world.store, name):
                    return call.session
            await asyncio.sleep(0.05)
        return None

    async def _talk(self, phone, size):
        while sum(len(stream.heard) for stream in phone.streams) < size:
            if phone.stream.socket.closed:
                code, reason = await phone.closed()
                if code in (1000, 1008) and reason:
                    return reason.partition(":")[0]
                await self._dial(phone)
            await asyncio.sleep(0.05)
        await phone.hang_up()
        return "client_close"
