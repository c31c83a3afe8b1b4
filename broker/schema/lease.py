"""The lease: one Redis hash per session, which records its state and who may write to it."""

import hashlib
import math
import secrets
from typing import Literal, NamedTuple

from msgspec import Struct

Counter = Literal["generation", "term"]
LogName = Literal["commands", "events"]
Activity = Literal[
    "append", "signal", "playback_ack", "heartbeat", "attach", "detach", "resume", "model_output"
]


class Fence(Struct, frozen=True):
    """The right to write: a socket's `generation` or a worker's `term`, with a random owner."""

    counter: Counter
    number: int
    owner: str


class Played(NamedTuple):
    """The first audio that a caller has not heard: an event's number, and a byte in its audio."""

    event: int
    offset: int


class Route(Struct, frozen=True, omit_defaults=True):
    """The parts of a lease that decide which queue and feeds a script touches."""

    model: str = ""
    gateway: str | None = None
    worker: str | None = None


class Whereabouts(Struct, frozen=True, array_like=True):
    """The fields of a lease that a resume reads before it runs its script."""

    tenant: str
    generation: int
    model: str
    gateway: str | None
    worker: str | None

    @property
    def route(self) -> Route:
        return Route(self.model, self.gateway, self.worker)


class Timeouts(Struct, frozen=True, kw_only=True):
    """A session's timeouts, in seconds. They are fixed when the session opens."""

    idle_ttl: float | None = 300
    disconnect_grace: float = 30
    queue: float = 5
    takeover: float = 30
    close: float = 10
    max_length: float | None = 4 * 3600
    timeline_ttl: float = 3600
    transcript_ttl: float | None = None
    """How long the transcript is kept after the end. With `None`, no transcript is kept."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            seconds = getattr(self, name)
            is_disabled = seconds is None and name in ("idle_ttl", "max_length", "transcript_ttl")
            if not is_disabled and not 0 < seconds < math.inf:
                raise ValueError(f"{name} must be a positive number of seconds, not {seconds}")


class Quota(Struct, frozen=True):
    """A tenant's limits, counted across all gateways."""

    max_sessions: int | None = None
    opens_per_minute: int | None = None


class Lease(Struct, frozen=True, kw_only=True):
    """A lease as a script returned it. docs/reference/redis.md describes each field."""

    id: str
    model: str
    tenant: str
    dialect: str
    state: Literal["queued", "active", "detached", "ended"]
    reason: str | None = None
    session: str | None = None
    caller_session: str | None = None
    has_backends: bool = False
    webhooks: bool = False
    transcript_ttl_ms: int | None = None
    traceparent: str | None = None

    generation: int
    gateway: str | None = None
    gateway_owner: str
    term: int
    worker: str | None = None
    worker_owner: str | None = None
    turn_based: bool = False

    opened_at: int
    active_at: int
    activity: str
    claimed_at: int | None = None
    detached_at: int | None = None
    closing_at: int | None = None
    ended_at: int | None = None
    purged_at: int | None = None
    operations: str | None = None
    progress: str | None = None
    crashes: int = 0
    probation_ms: int | None = None

    client_seq: int
    commands_head: int
    commands_applied: int
    commands_checkpointed: int
    commands_bytes: int
    events_head: int
    events_acked: int
    events_bytes: int
    played_event: int = 0
    played_bytes: int = 0
    command_writers: str = ""
    event_writers: str = ""

    @property
    def route(self) -> Route:
        return Route(self.model, self.gateway, self.worker)

    def fence(self, counter: Counter) -> Fence:
        if counter == "generation":
            return Fence(counter, self.generation, self.gateway_owner)
        return Fence(counter, self.term, self.worker_owner or "")

    def holder(self, counter: Counter) -> str | None:
        return self.gateway if counter == "generation" else self.worker

    def bytes_of(self, log: LogName) -> int:
        """Return the total bytes ever appended to a log, including trimmed entries."""
        return self.commands_bytes if log == "commands" else self.events_bytes


def writer_of(writers: str, number: int) -> str | None:
    """Return the owner that wrote or will write entry `number`, if `writers` records it."""
    spans = (writer.partition(":") for writer in reversed(writers.split()))
    return next((owner for first, _, owner in spans if int(first) <= number), None)


def new_owner() -> str:
    return secrets.token_hex(8)


def new_token() -> str:
    return secrets.token_urlsafe(32)


def digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)
