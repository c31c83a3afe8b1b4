"""The arguments and replies of the scripts for backends, which join a session beside its caller."""

from msgspec import Struct

from broker.schema.lease import Fence
from broker.schema.messages import ControlCall, Message

TO_ALL, TO_AUDIO = "all", "audio"
"""The audiences of an event, other than the id of one backend."""
EVENTS_PER_TERM = 10**9
"""Each term numbers its events from a multiple of this, so that no number is ever used twice."""


class BackendRecord(Struct, kw_only=True):
    """A backend's field in the session's `backends` hash."""

    id: str
    gateway: str
    audio: bool
    generation: int
    head: int
    """The number of the last stored command."""
    client_seq: int


class BackendProgress(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a worker's checkpoint holds about one backend."""

    first_event: int
    applied: int = 0
    client_seq: int = 0
    """The backend's own number for the last numbered command that was applied."""
    audio: bool = False


class AttachBackend(ControlCall, kw_only=True):
    backend: str
    gateway: str
    owner: str
    token: str
    audio: bool = False
    generation: int | None = None
    """For a resume: the generation to replace."""


class NewCommand(Message, kw_only=True):
    number: int
    body: str
    client_seq: int = 0


class Exchange(ControlCall, kw_only=True):
    backend: str
    owner: str
    head: int
    commands: list[NewCommand]
    acked: int
    after: int | None = None
    """The number after which to read events. With `None`, no events are read."""
    notify: bool = False
    """Whether to tell the worker that it has something to read."""
    wants_session: bool = False
    leave: int | None = None
    """Remove the backend, if its commands up to this number are stored."""


class Exchanged(Struct, kw_only=True):
    head: int = 0
    progress: BackendProgress | None = None
    worker: str | None = None
    reason: str | None = None
    session: str | None = None
    trimmed: int = 0
    events: list[str] = []
    last_event: int = 0
    position: int = 0
    """The number of the last event that was read, even if it was for another backend."""
    has_more: bool = False


class ReadCommands(ControlCall, kw_only=True):
    fence: Fence
    known: dict[str, int]
    """The number of the last command that the worker has from each backend."""


class StoredCommand(Struct, frozen=True, kw_only=True):
    backend: str
    number: int
    after: int
    """The number of the caller's last command when this command was stored."""
    body: str


class Waiting(Struct, kw_only=True):
    backends: list[BackendRecord]
    commands: list[StoredCommand]
    senders: list[str]
    """The backends that still have stored commands. Such a backend may have left."""
    has_more: bool = False
