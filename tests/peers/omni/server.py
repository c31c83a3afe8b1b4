"""Runs vLLM-Omni's WebSocket handler and session engine: server.py PACKAGE_FOLDER MODEL.

The model's inference stages are replaced by a script from models.py.
"""

# The placeholders must be installed before vLLM-Omni is imported.
# ruff: noqa: E402

import asyncio
import socket
import sys
from types import SimpleNamespace

import placeholders
import uvicorn
from fastapi import FastAPI, WebSocket
from models import MODELS, report

placeholders.install(sys.argv[1])

from vllm_omni.config.stage_config import DuplexSessionRuntimeConfig
from vllm_omni.engine.duplex import contracts
from vllm_omni.engine.duplex.messages import DuplexSessionCommandMessage
from vllm_omni.engine.duplex.session.manager import DuplexSessionManager
from vllm_omni.engine.duplex_omni_engine import DuplexOmniEngine
from vllm_omni.entrypoints.duplex.serving import OmniDuplexSessionHandler
from vllm_omni.entrypoints.duplex_omni import DuplexOmni
from vllm_omni.outputs import OmniRequestOutput


class Stages(contracts.DuplexStagePort):
    def __init__(self, model):
        self.manager = None
        self._model = model

    @property
    def stage_count(self):
        return self._model.stages

    def sampling_defaults(self):
        return (None,) * self.stage_count

    def ensure_request(self, context):
        self.manager.register_request(context.request_id, context.session_id)

    async def submit(self, submission):
        context, loop = submission.context, asyncio.get_running_loop()
        for output in self._model.outputs(submission.prompt):
            loop.call_soon(self._deliver, context, *output)
        return contracts.DuplexStageSubmissionResult(context.request_id, context.stage_id, 0)

    def _deliver(self, request, stage, text, audio, finished):
        output = OmniRequestOutput(
            request_id=request.request_id,
            finished=finished,
            outputs=[SimpleNamespace(text=text, token_ids=[], finish_reason=None)],
            _multimodal_output={} if audio is None else {"audio": audio, "sr": 24_000},
        )
        identity = contracts.DuplexRequestIdentity(request.session_id, request.fence)
        context = contracts.DuplexOutputContext(identity, request.final_stage_id, finished)
        if runner := self.manager.runners.get(request.session_id):
            runner.on_stage_output(
                stage, output, None, request_id=output.request_id, context=context
            )

    async def cleanup(self, request_ids, *, abort=False):
        pass

    async def abort_requests(self, request_ids):
        pass


class Engine(DuplexOmniEngine):
    """Connects the API to the session manager, in place of the orchestrator's queues."""

    def __init__(self, model, on_event):
        self.duplex_session_config = DuplexSessionRuntimeConfig()
        self.rpc_client = self
        self._loop, self._results = asyncio.get_running_loop(), {}
        stages = Stages(model)
        self._manager = stages.manager = DuplexSessionManager(
            plugin=model.plugin,
            stage_port=stages,
            output_sink=SimpleNamespace(put_nowait=on_event),
            result_sink=self,
            runtime_config=self.duplex_session_config,
            model_config=SimpleNamespace(
                model="scripted", max_model_len=8192, hf_config=SimpleNamespace(stt_cfg={})
            ),
        )

    def execute(self, key, message, **_):
        async def call():
            self._results[key] = result = self._loop.create_future()
            self._manager.dispatch(message)
            return await result

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    async def put(self, result):
        self._results.pop(result.rpc_correlation_key).set_result(result)

    async def submit_command_async(self, session_id, command):
        self._manager.dispatch(DuplexSessionCommandMessage(session_id=session_id, command=command))


async def main(name):
    omni = DuplexOmni()
    omni.model, omni._final_output_handler = name, lambda: None
    omni.engine = Engine(MODELS[name](), omni._route_engine_message)
    handler, app = OmniDuplexSessionHandler(duplex_omni=omni), FastAPI()

    @app.websocket("/v1/realtime")
    async def realtime(websocket: WebSocket):
        await handler.handle_realtime_session(websocket)

    listener = socket.create_server(("127.0.0.1", 0))
    report("url", f"ws://127.0.0.1:{listener.getsockname()[1]}")
    await uvicorn.Server(uvicorn.Config(app, log_level="warning")).serve([listener])


asyncio.run(main(sys.argv[2]))
