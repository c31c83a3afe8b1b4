"""Reads the client's optional settings, and warns once about each that a stage cannot apply."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import structlog
from msgspec import Meta, Struct

from workers.adapters.voice.options import Options

_log = structlog.get_logger()

_warned: defaultdict[str, set[str]] = defaultdict(set)


class _Reasoning(Struct, frozen=True, forbid_unknown_fields=True):
    effort: Annotated[str, Meta(max_length=32)] | None = None


class _TokenLimits(Struct, frozen=True, forbid_unknown_fields=True):
    post_instructions: Annotated[int, Meta(ge=1)] | None = None


class _Retention(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["retention_ratio"]
    retention_ratio: Annotated[float, Meta(ge=0, le=1)]
    token_limits: _TokenLimits | None = None


class ChatSettings(Struct, frozen=True):
    """The fields of `Settings.extra` that concern the chat stage."""

    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning = _Reasoning()
    truncation: Literal["auto", "disabled"] | _Retention = "auto"

    @property
    def retention_ratio(self) -> float | None:
        """The fraction of the conversation to keep when the context is full."""
        return None if isinstance(self.truncation, str) else self.truncation.retention_ratio

    @property
    def history_tokens(self) -> int | None:
        limits = None if isinstance(self.truncation, str) else self.truncation.token_limits
        return limits.post_instructions if limits else None


def applied_settings(options: Options) -> tuple[str, ...]:
    """Return the value for `Capabilities.settings`. The runtime warns about all other settings."""
    names = ["temperature", "transcription", "speed", "parallel_tool_calls", "truncation"]
    if options.chat_url or options.chat_pool:
        names.append("reasoning")
    if options.tts_pool or (options.tts_url and options.tts_voice is None):
        names.append("voice")
    return tuple(names)


def chat_settings(session_id: str, extra: Mapping[str, Any]) -> ChatSettings:
    """Leave out an invalid value with a warning, so that the value does not fail every turn."""
    valid = {}
    for name in extra.keys() & ChatSettings.__struct_fields__:
        try:
            valid[name] = getattr(msgspec.convert({name: extra[name]}, ChatSettings), name)
        except msgspec.ValidationError as error:
            warn_ignored(session_id, name, str(error)[:200])
    return ChatSettings(**valid)


def warn_ignored(session_id: str, setting: str, cause: str) -> None:
    if setting not in _warned[session_id]:
        _warned[session_id].add(setting)
        _log.warning("settings ignored", session=session_id, fields=[setting], cause=cause)


def forget_warnings(session_id: str) -> None:
    _warned.pop(session_id, None)
