"""One line for each record on standard error, ours and the libraries' alike."""

import json
import logging
import re
import sys

import structlog
from structlog.typing import EventDict, Processor

from stayline_cli.terminal import printable

_BARE = re.compile(r"[\w./:@+-]+", re.ASCII)


def configure_logs(format: str) -> None:
    shared: list[Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper("iso", key="time"),
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=lambda: logging.getLogger("stayline"),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
    render = structlog.processors.JSONRenderer() if format == "json" else _render
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=shared,
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, render],
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("stayline").setLevel(logging.INFO)
    logging.captureWarnings(True)


def _render(_: object, __: str, record: EventDict) -> str:
    return as_text(record)


def as_text(record: EventDict) -> str:
    head = f"{record.pop('time')} {record.pop('level'):7} {record.pop('event')}"
    trace = [f"    {line}" for line in record.pop("exception", "").split("\n") if line]
    fields = [f"{key}={_quoted(str(value))}" for key, value in record.items()]
    return "\n".join(map(printable, [" ".join([head, *fields]), *trace]))


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else json.dumps(text, ensure_ascii=False)
