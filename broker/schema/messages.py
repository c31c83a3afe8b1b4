"""The arguments and replies of the Lua scripts. Each script's header names its message."""

from typing import Any

from msgspec import Struct

from broker.schema.lease import Activity, Fence, Lease, LogName, Played


class Message(Struct, kw_only=True, omit_defaults=True):
    """Sent as MessagePack. A field that has its default value is left out, and is nil in Lua."""


class Layout(Message, kw_only=True):
    version: int
    shards: int
    """The number of shards that take new sessions."""
    next_shards: int = 0
    """The number of shards that processes must serve while shards are being added."""
    earlier_shards: str = ""


class SyncLayout(Message, kw_only=True):
    layout: Layout
    raises: bool | None = None


class Heartbeat(Message, kw_only=True):
    process: str
    timeout_ms: int
    description: str
    model: str | None
    is_pool: bool | None = None
    channel: str | None = None
    reconnected: bool | None = None


class FindDue(Message, kw_only=True):
    reaper: str
    timeout_ms: int
    limit: int
    channels: str
    """The prefix of every process's presence channel."""
    witness: str | None = None
    """The caller's process id, if it may check other processes for a lost presence connection."""
    reconnected: bool | None = None
    """The caller recently lost this shard, so processes that look dead may be reconnecting."""
    new_primary: bool | None = None
    turns: int | None = None
    """Asks for the caller's next turn to poll, this many turns after the last one given out."""


class Look(Message, kw_only=True):
    """A worker reports its load, and asks for its share of the queued sessions."""

    process: str
    used: int
    slots: int
    at_least: int
    """The number of sessions to offer even if that exceeds the worker's share."""
    lagging: bool = False
    random: int = 0
    """Chooses among the sessions that the worker could equally well be offered."""
    layout: int = 1
    weight: float | None = None


class PostOrder(Message, kw_only=True):
    order: str
    timeout_ms: int


class Answer(Message, kw_only=True):
    process: str
    order: str
    ack: str


class Mint(Message, kw_only=True):
    tenant: str
    grant: str
    lifetime_ms: int
    per_minute: int


class Count(Message, kw_only=True):
    model: str


class ElectReporter(Message, kw_only=True):
    process: str


class AskPermissions(Message, kw_only=True):
    commands: dict[str, list[str]]


class StoreChunk(Message, kw_only=True):
    """Stores one chunk of a cache for the session's next worker."""

    fence: Fence
    field: str
    lifetime_ms: int


class ControlCall(Message, kw_only=True):
    """A call about one session. It is safe to retry after a lost reply."""

    session: str


class Open(ControlCall, kw_only=True):
    gateway: str
    owner: str
    token: str
    tenant: str
    dialect: str
    queue_limit: int
    idle_ttl_ms: int | None
    disconnect_grace_ms: int
    queue_timeout_ms: int
    takeover_timeout_ms: int
    close_timeout_ms: int
    max_length_ms: int | None = None
    timeline_ttl_ms: int
    max_sessions: int | None = None
    opens_per_minute: int | None = None
    displaceable: bool | None = None
    transcript_ttl_ms: int | None = None
    webhooks: bool = False
    traceparent: str | None = None
    allows_pool: bool | None = None


class Claim(ControlCall, kw_only=True):
    worker: str
    owner: str
    turn_based: bool | None = None


class Resume(ControlCall, kw_only=True):
    gateway: str
    owner: str
    generation: int
    token: str
    new_token: str
    cursor: int
    channels: str
    without_token: bool = False
    """Whether the gateway has checked in another way that the session is the caller's."""
    from_acked: bool = False
    """Whether the gateway reads all unacknowledged events, wherever `cursor` is."""


class Touch(ControlCall, kw_only=True):
    fence: Fence
    activity: Activity


class Acknowledge(ControlCall, kw_only=True):
    fence: Fence
    cursor: int
    by_client: bool | None = None
    """The client itself has sent an ack, which shows that it can resume."""
    played: Played | None = None
    confirmed: int | None = None


class LetGo(ControlCall, kw_only=True):
    fence: Fence
    why: str | None = None
    hung_for_ms: int | None = None
    crashed: bool | None = None
    written: int | None = None
    """The position of the holder's last write. If Redis lacks that write, the outcome is `gap`."""


class ClearBlame(ControlCall, kw_only=True):
    term: int


class Displace(Message, kw_only=True):
    """Ends a session only if its client has still not shown that it resumes."""

    entry: str
    """The session's member of the `displaceable` set."""
    owner: str
    """A random id, by which the script recognizes a retry."""
    for_slot: bool | None = None
    """End the session only if that frees a slot for a new session."""


class End(ControlCall, kw_only=True):
    reason: str
    retryable: bool | None = None
    fence: Fence | None = None
    written: int | None = None
    displace: Displace | None = None
    hangup: bool = False
    """Whether the application ends the call on purpose, which a client must not see as an error."""


class Purge(ControlCall, kw_only=True):
    reason: str


class Expire(ControlCall, kw_only=True):
    timeout_ms: int


class Evict(ControlCall, kw_only=True):
    process: str
    timeout_ms: int


class Read(ControlCall, kw_only=True):
    log: LogName | None = None
    after: int | None = None
    reader: str | None = None
    """The fence owner of the socket that is reading."""
    read_from: str | None = None
    """The fence owner that wrote entry `after`, as the reader received it."""


class WriteResult(Message, kw_only=True):
    index: int
    outcome: str
    reason: str | None = None
    reader: str | None = None
    wanted: int | None = None


class Queued(Message, kw_only=True):
    session: str
    score: int


class ShardOffer(Message, kw_only=True):
    waiting: int
    moving: int = 0
    """The number of waiting sessions that have had a worker before."""
    free: int = 0
    rivals: int = 0
    """About how many workers have as good a claim to the next session as the caller."""
    queued: list[Queued] = []
    suspects: list[str] = []
    overdue_suspects: list[str] = []


class ShardCensus(Message, kw_only=True):
    queued: int
    detached: int
    longest_wait_ms: int
    ended: dict[str, int]


class Reply(Message, kw_only=True):
    """The reply of any script. Each script's header says which fields it sets."""

    outcome: str
    lease: Lease | None = None
    first: int = 0
    entries: list[Any] = []
    details: dict[str, Any] = {}
    """The reply of a script about backends. broker/schema/backends.py has its fields."""
    backlog: int = 0
    results: list[WriteResult] = []
    holdings: list[str] = []
    models: dict[str, str] = {}
    sessions: list[str] = []
    wait_ms: int | None = None
    turn_ms: int | None = None
    expires_at: int = 0
    orders: list[str] = []
    offer: ShardOffer | None = None
    layout: Layout | None = None
    census: ShardCensus | None = None
    denied: list[str] = []
    was_away: bool = False
    may_displace: bool = False
    """Whether the open would succeed if one of the tenant's sessions ended."""
