"""A backend that joins a call, numbers its commands, and resumes. Its sockets are short-lived.

Command N sets the instructions to N, so the caller's `session.updated` events show each effect.
"""

import asyncio
import json
import random
from contextlib import suppress
from functools import partial

import aiohttp

from tests.chaos.sockets import SOCKET_ERRORS, Refused, abort

_COMMAND_INTERVAL = 0.3
_CONNECT_TIMEOUT = 15


class Backend:
    def __init__(self, world, call, session_id):
        self._world = world
        self._note = partial(world.history.note, call=call)
        self._random = random.Random(f"{world.seed} {call} backend")
        self._query = {"call_id": session_id}
        self._commands = self._cursor = 0
        self._finished = False

    async def run(self):
        while not self._finished:
            socket, gateway = None, self._random.choice(self._world.gateways)
            try:
                with suppress(*SOCKET_ERRORS):
                    socket = await self._connect(gateway)
                    # The backend dies without a close frame, whatever it is doing.
                    async with asyncio.timeout(self._random.uniform(0.5, 4)):
                        await self._converse(socket)
            finally:
                abort(socket)
            await asyncio.sleep(0.05)

    async def _connect(self, gateway):
        query = self._query | {"last_received_server_event_seq": self._cursor}
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                return await self._world.http.ws_connect(f"{gateway.url}/v1/realtime", params=query)
        except Refused as refused:
            # A full session refuses a join only if earlier joins were lost before their reply.
            if (
                not refused.error.get("retryable")
                and refused.error["code"] != "concurrency_limit_exceeded"
            ):
                self._end(refused.error["code"])
            raise

    def _end(self, reason):
        self._note("backend ended", reason=reason)
        self._finished = True

    async def _converse(self, socket):
        writing = None
        try:
            while (message := await socket.receive()).type is aiohttp.WSMsgType.TEXT:
                event = json.loads(message.data)
                self._note("backend received", event=_summary(event))
                self._cursor = event.get("server_event_seq", self._cursor)
                if "resume_token" in event:
                    self._query["resume_token"] = event["resume_token"]
                    stored = event.get("last_received_client_event_seq", 0)
                    writing = asyncio.create_task(self._write(socket, stored))
            if message.type is aiohttp.WSMsgType.CLOSE and message.data != 1012:
                self._end(message.extra)
        finally:
            if writing is not None:
                writing.cancel()

    async def _write(self, socket, sent):
        with suppress(*SOCKET_ERRORS):
            while True:
                self._commands += not self._world.faults_done
                for number in range(sent + 1, self._commands + 1):
                    session = {"type": "realtime", "instructions": str(number)}
                    command = {"type": "session.update", "session": session}
                    await socket.send_json(command | {"client_event_seq": number})
                sent = self._commands
                await socket.send_json(
                    {"type": "session.event_ack", "server_event_seq": self._cursor}
                )
                await asyncio.sleep(_COMMAND_INTERVAL)


def _summary(event):
    """Keep what the checks need, so that a long run fits in memory."""
    names = ("type", "server_event_seq", "client_event_seq", "response_id", "error")
    kept = {name: event[name] for name in names if name in event}
    if event["type"] == "session.updated":
        kept["session"] = {"instructions": event["session"]["instructions"]}
    return kept
