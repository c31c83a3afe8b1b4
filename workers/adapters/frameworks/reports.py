"""Holds back a bot's actions on its session until the next snapshot.

An action and the snapshot then reach Redis in one write, so that they agree after a crash.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import structlog

from stayline import Session, StaylineError

_log = structlog.get_logger()


class Reports:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._actions: list[Callable[[], None]] = []
        self._is_requested = False
        self._requests: set[asyncio.Task[None]] = set()

    def add(self, action: Callable[[], None]) -> None:
        self._actions.append(action)
        self.save()

    def save(self) -> None:
        """Ask for a snapshot, without waiting for it."""
        if not self._is_requested:
            self._is_requested = True
            self._requests.add(request := asyncio.create_task(self._checkpoint()))
            request.add_done_callback(self._requests.discard)

    async def _checkpoint(self) -> None:
        with suppress(StaylineError):
            await self._session.checkpoint()

    async def wait_until_stored(self) -> None:
        """Wait until Redis has the actions. If the session has left, wait to be cancelled."""
        try:
            await self._session.checkpoint()
        except StaylineError:
            await asyncio.Future()

    def apply(self) -> None:
        actions, self._actions, self._is_requested = self._actions, [], False
        for action in actions:
            try:
                action()
            except (StaylineError, TypeError, ValueError):
                _log.exception("bot's report was refused", session=self._session.id)

    async def close(self) -> None:
        self._is_requested = True
        for request in self._requests:
            request.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)
