"""A server with OpenAI's transcription, chat and speech routes, which answers at once."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
from aiohttp import web

from stayline_cli.listening import listening

_ANSWER = "We have a table for you at seven. Is there anything else for today?"
_SAMPLES_A_LETTER = 1440


async def _transcribe(request: web.Request) -> web.Response:
    await request.read()
    return web.json_response({"text": "I would like a table."})


async def _chat(request: web.Request) -> web.Response:
    await request.read()
    choices = ({"index": 0, "delta": {"content": f"{word} "}} for word in _ANSWER.split())
    events = [json.dumps({"id": "chat", "model": "any", "choices": [each]}) for each in choices]
    text = "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))
    return web.Response(text=text, content_type="text/event-stream")


async def _speak(request: web.Request) -> web.Response:
    count = len((await request.json())["input"]) * _SAMPLES_A_LETTER
    samples = np.random.default_rng(0).integers(-9000, 9000, count, dtype="<i2")
    return web.Response(
        body=samples.tobytes(), content_type="audio/pcm", headers={"x-request-id": "1"}
    )


@asynccontextmanager
async def model_server() -> AsyncIterator[dict[str, str]]:
    """Yield the environment that points the frameworks at the server, with no telemetry."""
    app = web.Application(client_max_size=2**24)
    app.router.add_post("/v1/audio/transcriptions", _transcribe)
    app.router.add_post("/v1/chat/completions", _chat)
    app.router.add_post("/v1/audio/speech", _speak)
    async with listening(app, "127.0.0.1", 0, "") as address:
        yield {
            "OPENAI_BASE_URL": f"http://{address}/v1",
            "OPENAI_API_KEY": "unused",
            "OTEL_SDK_DISABLED": "true",
            "ORT_DISABLE_TELEMETRY": "1",
        }
