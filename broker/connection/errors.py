"""The errors that callers get when Redis is unavailable or a script refuses a call."""

import asyncio
import re
from collections.abc import Awaitable, Iterable
from typing import TypeVar

from broker.schema.messages import Reply
from stayline import StaylineError

_T = TypeVar("_T")

_ERRORS = {
    "unknown_session": ("unknown_session", "No such session: it never existed, or has expired"),
    "invalid_token": ("invalid_resume_token", "The resume token is wrong or has been replaced"),
    "journal_gap": ("journal_gap", "Events after that number have been acknowledged and trimmed"),
    "cursor_ahead": ("session_resume_conflict", "The session has not reached that event number"),
    "cursor_unseen": ("session_resume_conflict", "No event with that number was sent to a client"),
    "unknown_backend": ("session_resume_expired", "That backend has left: join again"),
    "too_many_backends": ("concurrency_limit_exceeded", "A session has at most 8 backends"),
    "fenced": ("fenced", "Another holder has replaced this one"),
    "taken": ("taken", "The session is no longer waiting for a worker"),
    "state_lost": ("state_lost", "Redis has lost writes of this session"),
    "model_not_found": ("model_not_found", "No worker has served that model"),
    "is_pool": ("model_not_allowed", "That model is a pool, which this tenant's keys do not name"),
}
_SCRIPT_PROBLEMS = {
    r"unexpected symbol near '#'|Invalid flag: allow-": (
        "This server cannot run scripts that start with #!lua, as Dragonfly and Redis 6 cannot. "
        "Use Redis 7.0+ or Valkey"
    ),
    r"command is not allowed from script|Unknown \w* ?command called from script": (
        "This server does not let scripts run a command that Stayline needs, as ElastiCache "
        "Serverless does with TIME. `stayline doctor` names the command"
    ),
}


class Unavailable(StaylineError):
    """Redis did not answer, or is temporarily unavailable. The call may still have taken effect."""

    def __init__(self, message: str, code: str = "redis_unavailable") -> None:
        super().__init__(code, message, retryable=True)


class Disconnected(Unavailable):
    """The connection to Redis failed or timed out."""


async def gather_available(calls: Iterable[Awaitable[_T]]) -> list[_T]:
    """Await one call per shard. Skip the shards that are unavailable, unless all of them are."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    answers = [result for result in results if not isinstance(result, BaseException)]
    for result in results:
        if isinstance(result, BaseException) and not (answers and isinstance(result, Unavailable)):
            raise result
    return answers


def why_scripts_fail(error: str) -> str | None:
    """Explain an error reply, if it shows that the server cannot run Stayline's scripts at all."""
    return next((why for sign, why in _SCRIPT_PROBLEMS.items() if re.search(sign, error)), None)


class RateLimited(StaylineError):
    def __init__(self, seconds: float) -> None:
        message = f"This tenant has reached its per-minute limit: try again in {seconds:.0f} s"
        super().__init__("rate_limit_exceeded", message, retryable=True)
        self.seconds = seconds


def error_for(reply: Reply) -> StaylineError:
    if reply.outcome == "too_often":
        return RateLimited((reply.wait_ms or 0) / 1000)
    if reply.outcome == "too_many":
        message = "This tenant has reached its limit of concurrent sessions"
        return StaylineError("concurrency_limit_exceeded", message, retryable=True)
    if reply.outcome == "ended" and reply.lease is not None:
        return StaylineError("session_closed", f"The session has ended: {reply.lease.reason}")
    if reply.outcome == "queue_full":
        message = "Too many sessions are already waiting for that model"
        return StaylineError("resource_exhausted", message, retryable=True)
    if reply.outcome == "no_room":
        return StaylineError("resource_exhausted", "Redis is near its maxmemory", retryable=True)
    unexpected = ("internal_error", f"Redis answered {reply.outcome!r}")
    return StaylineError(*_ERRORS.get(reply.outcome, unexpected))
