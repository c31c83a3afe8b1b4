"""The optional parts of a write, and the copies that a feed carries."""

from typing import Any

from broker.schema.messages import Message


class Operation(Message, kw_only=True):
    id: str
    begin: bool


class Checkpoint(Message, kw_only=True):
    """The changes since the previous checkpoint. Only the worker interprets the fields."""

    changed: dict[str, str]
    removed: list[str]
    trim_through: int
    """The commands log's entries up to this id are no longer needed."""
    deleted: list[str]
    """The ids of later entries that are no longer needed."""
    session: str | None = None
    """The session's settings in its dialect, if they have changed."""
    caller_session: str | None = None
    """The part of `session` that an untrusted caller may see."""

    @property
    def size(self) -> int:
        """The approximate number of bytes that this checkpoint adds to a commit."""
        return sum(map(len, self.changed.values())) + len(self.session or "")


class Record(Message, kw_only=True):
    """The part of a commit that is not for the caller."""

    transcript: dict[str, str] | None = None
    backend_events: list[tuple[int, str, str]] | None = None
    """Each event's number, audience and JSON."""
    starts: bool = False
    """Whether to queue the `session.started` webhook, unless that has been done."""


class Extras(Message, kw_only=True):
    keys: int = 2
    """How many keys the write has."""
    close_reason: str | None = None
    operations: list[Operation] | None = None
    checkpoint: Checkpoint | None = None
    record: Record | None = None
    unseen: bool = False
    """Whether to set the lease's `events_unseen` to the first event that this write adds."""


class Batch(Message, kw_only=True):
    feeds: int
    has_runs: bool
    extras: list[tuple[int, Extras]] | None = None
    """Pairs of a write's index in the batch and that write's extras."""


class Copy(Message, kw_only=True, gc=False):
    """One session's part of a feed entry. An empty copy tells the reader to read the lease."""

    session: str
    first: int = 0
    entries: list[Any] | None = None
    """Each is an `Entry`. msgspec has no type for a union of `str` and `bytes`."""
    writer: str | None = None
    owner: str | None = None
    fence: int | None = None
    """The writer's generation or term. It is set whenever `writer` is."""
    backends: bool = False
    """Whether this copy only says that the session's backends have new commands or events."""
    queued_at: float | None = None
    """When the batch was first queued, in seconds on Redis's clock. Only the first copy has it."""
