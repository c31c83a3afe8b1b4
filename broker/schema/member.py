"""The description of a gateway or worker that each heartbeat stores."""

from typing import Literal

from msgspec import Struct

Role = Literal["gateway", "worker", "pool_client"]
"""A `pool_client` is the second member of a worker that opens sessions on pools."""
State = Literal["serving", "draining", "falling_asleep", "asleep", "hung", "dead"]


class Member(Struct, kw_only=True, omit_defaults=True):
    """A process's entry in the `fleet` hash."""

    name: str
    role: Role
    version: str
    state: str
    model: str | None = None
    is_pool: bool = False
    slots: int | None = None
    adapter_version: str | None = None
    weight: float | None = None
    """The percentage of the model's new sessions that this worker gets, if it has a set share."""
    url: str | None = None
    """The URL that a gateway's clients connect to."""
    admin: str | None = None
    shards: int = 0
    """The number of shards that the process serves."""
    features: list[str] = []
    """The storage formats that the process can read in addition to layout 1."""
    suspects: int = 0
    stalled_ms: int = 0
    """How long the process's event loop had been blocked at this heartbeat."""
    grace_ms: int | None = None
    """How long a worker may take to send a heartbeat after it loses its presence connections."""
