"""Moves calls off a gateway before it exits."""

import asyncio
import math
from typing import Protocol

import anyio
import structlog

_log = structlog.get_logger()

# Sockets are closed over up to this many seconds, so that their resumes do not arrive together.
_SPREAD = 3.0
_MAX_GAP = 0.05
_POLL = 0.02


class Served(Protocol):
    """The connection of a caller or of a backend."""

    asked_to_resume: bool

    @property
    def will_resume(self) -> bool: ...

    @property
    def unsent_bytes(self) -> int: ...

    def ask_to_resume(self) -> None: ...


class Drain:
    """Asks clients that can resume to do so. Serves the others until they leave or the deadline."""

    def __init__(self, sockets: dict[anyio.CancelScope, Served | None]) -> None:
        self.done = asyncio.Event()
        self._sockets = sockets
        self._deadline = math.inf
        self._count = 0
        self._first_pass_done = asyncio.Event()

    @property
    def begun(self) -> bool:
        return self._deadline < math.inf

    def finish_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, anyio.current_time() + seconds)

    async def report(self) -> str:
        await self._first_pass_done.wait()
        staying = sum(c is not None and not c.asked_to_resume for c in self._sockets.values())
        rest = f"serving {staying} other(s) until the drain timeout" if staying else "exiting"
        return f"asked {self._count} client(s) to resume elsewhere; {rest}"

    async def run(self) -> None:
        _log.info("draining", sockets=len(self._sockets))
        while self._sockets and anyio.current_time() < self._deadline:
            await self._ask_clients_to_resume()
            self._first_pass_done.set()
            await asyncio.sleep(_POLL)
        self._first_pass_done.set()
        for scope in self._sockets:
            scope.cancel()
        while self._sockets:
            await asyncio.sleep(_POLL)
        self.done.set()

    async def _ask_clients_to_resume(self) -> None:
        connections = [
            connection
            for connection in self._sockets.values()
            if connection and connection.will_resume and not connection.asked_to_resume
        ]
        began = anyio.current_time()
        for index, connection in enumerate(connections):
            gap = min(_MAX_GAP, min(_SPREAD, (self._deadline - began) / 2) / len(connections))
            await anyio.sleep_until(began + index * gap)
            connection.ask_to_resume()
            self._count += 1
