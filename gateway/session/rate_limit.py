"""Limits one socket's event rate by pausing its reads. No event is dropped."""

import asyncio
import time
from collections.abc import Callable

from broker import Lease
from stayline import StaylineError

# Enough for a long recording that is sent all at once.
_BURST_SECONDS = 20
_BYTES_PER_EVENT = 4096
_EVENTS_PER_PAUSE = 16
# Even during a burst, events above this size are handled at no more than `_PEAK` times the rate.
# One after another, they would keep the gateway, Redis and the worker busy at the same time.
SPACED_EVENT = 64 * 1024
_PEAK, _MAX_SPACING = 3, 1.0


class RateLimit:
    def __init__(
        self, events_per_second: int, lease: Lease, warn: Callable[[StaylineError], None]
    ) -> None:
        self._rate = events_per_second
        self._warn = warn
        # Count the session's earlier input, so that a resume does not give it a new burst.
        used = max(lease.commands_bytes / _BYTES_PER_EVENT, lease.commands_head) / self._rate
        self._used_until = time.monotonic() + used - (lease.active_at - lease.opened_at) / 1000
        self._warned = False
        self._since_pause = self._spaced_until = 0.0

    def charge(self, size: int) -> bool:
        """Count an event (a large event counts as several). Returns whether to call `pause`."""
        self._since_pause += size / _BYTES_PER_EVENT if size > _BYTES_PER_EVENT else 1
        return self._since_pause >= _EVENTS_PER_PAUSE

    async def space_out(self, size: int) -> None:
        """Wait before an event above `SPACED_EVENT`, if the previous one was too recent."""
        await asyncio.sleep(self._spaced_until - time.monotonic())
        spacing = size / _BYTES_PER_EVENT / self._rate / _PEAK
        self._spaced_until = time.monotonic() + min(spacing, _MAX_SPACING)

    async def pause(self) -> bool:
        """Wait until the socket is within its rate. Returns whether a wait was needed."""
        now = time.monotonic()
        self._warned &= self._used_until > now
        self._used_until = max(self._used_until, now) + self._since_pause / self._rate
        self._since_pause, wait = 0, self._used_until - now - _BURST_SECONDS
        if wait > 0 and not self._warned:
            self._warned = True
            message = f"Slow down: this socket is now read at {self._rate} events a second"
            self._warn(StaylineError("rate_limit_exceeded", message, retryable=True))
        # Yield even with no wait. Otherwise, reading buffered events would starve other sockets.
        await asyncio.sleep(max(wait, 0))
        return wait > 0
