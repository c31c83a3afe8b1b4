"""Passes a client's optional settings to the adapter, or warns once that they are ignored."""

from collections.abc import Mapping

import msgspec
import structlog
from msgspec import Raw
from msgspec.structs import replace

from stayline import Settings, StaylineError
from workers.dialects.dialect import Dialect
from workers.state.session_state import Turn

_log = structlog.get_logger()

_OPTIONAL = ("voice", "temperature", "speed", "transcription")
_DEFAULTS = Settings()
_MAX_EXTRA_BYTES, _MAX_EXTRA_FIELDS, _MAX_EXTRA_BRACKETS = 2**20, 64, 128
_MAX_WARNED = 64


def with_extra(settings: Settings, unknown: Mapping[str, Raw], dialect: Dialect) -> Settings:
    """Add the unknown fields that the adapter has asked for. A null removes a field."""
    wanted = {path: value for path, value in unknown.items() if _is_extra(path, dialect)}
    if not wanted:
        return settings
    # Deep nesting can decode here and then fail to encode.
    if any(sum(map(bytes(raw).count, b"[{")) > _MAX_EXTRA_BRACKETS for raw in wanted.values()):
        raise StaylineError("bad_event", "An extra setting has too many objects or arrays")
    try:
        extra = settings.extra | {path: msgspec.json.decode(raw) for path, raw in wanted.items()}
    except ValueError as error:
        raise StaylineError("bad_event", f"An extra setting is invalid: {error}") from None
    extra = {path: value for path, value in extra.items() if value is not None}
    if len(extra) > _MAX_EXTRA_FIELDS or len(msgspec.json.encode(extra)) > _MAX_EXTRA_BYTES:
        message = f"A session has at most {_MAX_EXTRA_FIELDS} extra settings, of 1 MiB in total"
        raise StaylineError("event_too_large", message)
    return replace(settings, extra=extra)


def warn_if_ignored(
    settings: Settings, unknown: Mapping[str, Raw], dialect: Dialect, turn: Turn
) -> None:
    changed = {name for name in _OPTIONAL if getattr(settings, name) != getattr(_DEFAULTS, name)}
    given = {path for path, value in unknown.items() if value != Raw(b"null")}
    unused = changed.difference(dialect.capabilities.settings)
    unused |= {path for path in given if not _is_extra(path, dialect)}
    warn_once(unused, dialect, turn)


def warn_once(fields: set[str], dialect: Dialect, turn: Turn) -> None:
    ignored = sorted(fields.difference(turn.warned))
    if ignored and len(turn.warned) < _MAX_WARNED:
        turn.warned += ignored
        _log.warning("settings ignored", session=dialect.session_id, fields=ignored)


def _is_extra(path: str, dialect: Dialect) -> bool:
    names = (name for name in dialect.capabilities.settings if name not in _OPTIONAL)
    return any(f"{path}.".startswith(f"{name}.") for name in names)
