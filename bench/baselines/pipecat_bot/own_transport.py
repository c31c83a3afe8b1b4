"""Serves the example bot on Pipecat's FastAPI WebSocket transport, without Stayline."""

import runpy
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import uvicorn
from fastapi import FastAPI, WebSocket
from loguru import logger
from pipecat.audio.utils import create_stream_resampler
from pipecat.frames.frames import Frame, InputAudioRawFrame, OutputAudioRawFrame
from pipecat.runner.types import WebSocketRunnerArguments
from pipecat.serializers.base_serializer import FrameSerializer
from pipecat.transports.websocket.fastapi import FastAPIWebsocketParams, FastAPIWebsocketTransport

from bench.baselines.serving import tune_gc

_CALLER_RATE, _BOT_RATE = 24_000, 16_000


@dataclass
class _Arguments(WebSocketRunnerArguments):
    state: dict[str, Any] = field(default_factory=dict)


class _Append(msgspec.Struct):
    audio: bytes


class _Serializer(FrameSerializer):
    def __init__(self) -> None:
        super().__init__()
        self._resampler = create_stream_resampler()

    async def deserialize(self, data: str | bytes) -> Frame | None:
        audio = msgspec.json.decode(data, type=_Append).audio
        audio = await self._resampler.resample(audio, _CALLER_RATE, _BOT_RATE)
        return InputAudioRawFrame(audio, _BOT_RATE, 1) if audio else None

    async def serialize(self, frame: Frame) -> str | None:
        if not isinstance(frame, OutputAudioRawFrame):
            return None
        event = {"type": "response.output_audio.delta", "delta": frame.audio}
        return msgspec.json.encode(event).decode()


def _transport(arguments: _Arguments, _: object) -> FastAPIWebsocketTransport:
    params = FastAPIWebsocketParams(
        serializer=_Serializer(), audio_in_enabled=True, audio_out_enabled=True
    )
    return FastAPIWebsocketTransport(arguments.websocket, params)


if __name__ == "__main__":
    logger.remove()
    logger.add(sys.stderr, level="WARNING")
    bot = runpy.run_path(str(Path(sys.argv[1])))["bot"]
    bot.__globals__["StaylineTransport"] = _transport

    async def call(websocket: WebSocket) -> None:
        await websocket.accept()
        await bot(_Arguments(websocket=websocket))

    app = FastAPI()
    app.add_api_websocket_route("/v1/realtime", call)
    config = uvicorn.Config(app, loop="uvloop", log_level="warning", ws_per_message_deflate=False)
    listener = socket.create_server(("127.0.0.1", 0))
    tune_gc()
    print(f"ready ws://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(config).run([listener])
