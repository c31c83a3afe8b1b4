"""Imports an agent's file, and loads once what LiveKit would load in each job's process."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from livekit import local_inference
from livekit.agents import AgentServer, JobExecutorType, JobProcess
from livekit.agents.inference_runner import _InferenceRunner

from stayline import StaylineError
from workers.user_code import import_file


class Inference:
    """Runs the models that plugins have registered, such as the text-based turn detector."""

    def __init__(self) -> None:
        self._runners = {name: cls() for name, cls in _InferenceRunner.registered_runners.items()}
        for runner in self._runners.values():
            runner.initialize()

    async def do_inference(self, method: str, data: bytes) -> Any:
        return await asyncio.to_thread(self._runners[method].run, data)


class Program(NamedTuple):
    entry_point: Callable[[Any], Awaitable[object]]
    on_session_end: Callable[[Any], Awaitable[object]] | None
    process: JobProcess
    inference: Inference


def load_program(path: Path) -> Program:
    names = vars(import_file(path))
    server = next((each for each in names.values() if isinstance(each, AgentServer)), None)
    # An `AgentServer` has no public way to read what was registered with it.
    entry_point = (server and server._entrypoint_fnc) or names.get("entrypoint")
    if not inspect.iscoroutinefunction(entry_point):
        wanted = "an AgentServer with `@server.rtc_session()`, or `async def entrypoint(ctx)`"
        raise StaylineError("invalid_adapter", f"{path} needs {wanted}")
    process = JobProcess(executor_type=JobExecutorType.THREAD, user_arguments=None, http_proxy=None)
    if setup := (server.setup_fnc if server else names.get("prewarm")):
        setup(process)
    local_inference.init_vad()
    local_inference.init_eot()
    return Program(entry_point, server and server._session_end_fnc, process, Inference())
