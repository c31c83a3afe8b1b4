"""Imports a bot's file, and prepares Pipecat for many bots in one process."""

import importlib
import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import structlog
from loguru import logger

from stayline import StaylineError
from workers.user_code import import_file

_log = structlog.get_logger()

EntryPoint = Callable[[Any], Awaitable[object]]


def load_bot(path: Path) -> EntryPoint:
    # Pipecat logs a banner as it is imported, which would not be in the worker's log format.
    logger.disable("pipecat")
    importlib.import_module("pipecat")
    logger.enable("pipecat")
    bot = getattr(import_file(path), "bot", None)
    if not inspect.iscoroutinefunction(bot) or not _takes_one_argument(bot):
        raise StaylineError("invalid_adapter", f"{path} needs `async def bot(runner_args)`")
    # The default handler would log every word of every caller. A bot may have replaced it.
    with suppress(ValueError):
        logger.remove(0)
        logger.add(_write_log, level="INFO", filter={"pipecat": "WARNING"}, format="{message}")
    _share_models()
    _ignore_signals()
    return bot


def _takes_one_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


def _write_log(message: Any) -> None:
    record, level = message.record, message.record["level"].no
    level = max(each for each in (logging.INFO, logging.WARNING, logging.ERROR) if each <= level)
    details = {"exc_info": tuple(record["exception"])} if record["exception"] else {}
    _log.log(level, record["message"], logger=record["name"], **details)


class _SharedSessions:
    """Stands in for the module `onnxruntime`, and loads each model only once.

    A session holds no state between runs, and several threads may use it at a time.
    """

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self._sessions: dict[tuple[object, ...], object] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runtime, name)

    def InferenceSession(self, path: object, *, sess_options: Any, **options: Any) -> object:
        key = (str(path), sess_options.intra_op_num_threads, repr(options))
        if key not in self._sessions:
            self._sessions[key] = self._runtime.InferenceSession(path, sess_options, **options)
        return self._sessions[key]


def _share_models() -> None:
    """Each bot builds its own detectors, which would load their models on the event loop."""
    from pipecat.audio.turn.smart_turn import local_smart_turn_v3 as smart_turn
    from pipecat.audio.vad import silero

    silero.onnxruntime = smart_turn.ort = _SharedSessions(silero.onnxruntime)
    silero.SileroVADAnalyzer()
    smart_turn.LocalSmartTurnAnalyzerV3()


def _ignore_signals() -> None:
    """By default a bot's runner takes over SIGINT, and the worker could no longer drain on it."""
    from pipecat.workers.runner import WorkerRunner

    WorkerRunner._setup_sigint = WorkerRunner._setup_sigterm = lambda _: None
