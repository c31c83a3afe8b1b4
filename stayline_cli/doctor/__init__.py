"""What `stayline doctor` looks at. It changes nothing, and each finding says what to do."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str | None = None
    server: str | None = None
