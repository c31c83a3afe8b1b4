"""What remains of a call: the lines of its transcript, and its webhooks."""

from typing import Literal

from msgspec import Struct

from broker.schema.messages import Message
from stayline import Role


class Line(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One item of a transcript: a message, a tool call, or a tool's output (role `tool`)."""

    role: Role
    text: str
    generated: str | None = None
    """The whole answer, if the caller heard only `text`."""
    incomplete: bool = False
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class Webhook(Struct, frozen=True, kw_only=True):
    """An entry of the `webhooks` stream. It holds nothing that a purge would have to remove."""

    id: str
    type: Literal["session.started", "session.ended"]
    at: int
    session: str
    tenant: str
    model: str
    outcome: str = ""
    duration_seconds: float = 0
    input_audio_seconds: float = 0
    output_audio_seconds: float = 0
    input_tokens: int = 0
    output_tokens: int = 0


class TakeWebhooks(Message, kw_only=True):
    limit: int
    reserve_ms: int


class SettleWebhook(Message, kw_only=True):
    id: str
    at: int
    delivered: bool
