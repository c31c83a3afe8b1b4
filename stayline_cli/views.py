"""Converts sessions and processes to the dicts that `--json` and the console show."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from broker.admin.directory import Summary
from broker.admin.timeline import Timeline
from broker.fleet.members import Listed
from broker.records.transcript import Transcript
from broker.schema.keys import process_name
from stayline import StaylineError

_INTERNAL = ("gateway_owner", "worker_owner", "progress", "session", "caller_session")
_PROCESSES = ("gateway", "worker", "where")


def of_member(listed: Listed) -> dict[str, Any]:
    return asdict(listed.member) | {"used": listed.sessions, "sessions": listed.sessions}


def of_summary(summary: Summary) -> dict[str, Any]:
    return _readable(summary)


def of_timeline(timeline: Timeline) -> dict[str, Any]:
    return {
        **(_readable(timeline.lease) if timeline.lease else {}),
        **_readable(timeline.summary),
        "timeline": list(map(_readable, timeline.moments)),
        "turns": list(map(_readable, timeline.timings)),
    }


def of_transcript(transcript: Transcript) -> list[dict[str, Any]]:
    return list(msgspec.to_builtins(transcript.lines))


def parse_metadata(pairs: Iterable[str]) -> dict[str, str]:
    metadata = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise StaylineError("bad_filter", f"Metadata must be KEY=VALUE, not {pair!r}")
        metadata[key] = value
    return metadata


def _readable(record: Struct) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(record).items() if name not in _INTERNAL}
    for name, value in fields.items():
        if value is not None and (name == "at" or name.endswith("_at")):
            moment = datetime.fromtimestamp(value / 1000, UTC)
            fields[name] = moment.isoformat(timespec="milliseconds")
        elif value is not None and name in _PROCESSES:
            fields[name] = process_name(value)
    return fields
