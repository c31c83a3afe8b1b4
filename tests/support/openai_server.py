"""A mock OpenAI-compatible server. A test can script each of its answers."""

import asyncio
import io
import json
from collections import defaultdict, deque
from contextlib import asynccontextmanager

import numpy as np
import soundfile
from aiohttp import web

from stayline_cli.listening import listening

BREAK, STALL = object(), object()
SECONDS_A_LETTER = 0.01


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def saying(*pieces):
    return [*(delta(content=piece) for piece in pieces), delta("stop")]


def refusal(message, status=400):
    return web.json_response({"error": {"message": message}}, status=status)


def wav(text, rate=24_000):
    """Return a WAV file whose length depends on the text, and whose samples all differ."""
    samples = np.arange(round(len(text) * SECONDS_A_LETTER * rate)) % 30_000 + 1
    soundfile.write(file := io.BytesIO(), samples.astype("<i2"), rate, "PCM_16", format="WAV")
    return file.getvalue()


def _is_test(path, body):
    """Whether a worker sent this request to warm the server up, or to check that it works."""
    if path == "transcriptions":
        return not body["file"][0].any()
    if path == "speech":
        return body["input"] == "Hello."
    return path == "completions" and body["messages"][0]["content"].startswith("Be brief.")


class OpenAiServer:
    """An answer is a response, `STALL`, or a list to stream: events, bytes, `BREAK` or `STALL`."""

    def __init__(self):
        self.script = defaultdict(deque)
        """The next answers for each path. A worker's test requests do not use them up."""
        self.rules = {}
        """For each path, a function of the body. Unless it returns `None`, that is the answer."""
        self.asked = defaultdict(list)
        self.tested = defaultdict(list)
        self.keys = set()
        self.queries = set()
        self.hung_up = 0
        self.chat = lambda body: saying("Fine.")
        """Answers a chat request for which `script` has no answer."""

    async def handle(self, request):
        path = request.match_info["path"].rpartition("/")[2]
        self.keys.add(request.headers.get("Authorization"))
        self.queries.add(request.query_string)
        if path == "transcriptions":
            body = dict(await request.post())
            with body["file"].file as file:
                body["file"] = soundfile.read(file)
        else:
            body = await request.json()
        is_test = _is_test(path, body)
        (self.tested if is_test else self.asked)[path].append(body)
        answer = self.rules[path](body) if path in self.rules else None
        if answer is None:
            is_scripted = self.script[path] and not is_test
            answer = (
                self.script[path].popleft() if is_scripted else self._default_answer(path, body)
            )
        if answer is STALL:
            await self._stall(request)
        try:
            return await self._stream(request, answer) if isinstance(answer, list) else answer
        except ConnectionError:
            raise asyncio.CancelledError from None

    def _default_answer(self, path, body):
        if path == "transcriptions":
            return web.json_response({"text": " What time is it?"})
        if path == "completions":
            return self.chat(body)
        return web.Response(body=wav(body["input"]))

    async def _stream(self, request, events):
        is_audio = request.path.endswith("speech")
        response = web.StreamResponse()
        response.content_type = "audio/wav" if is_audio else "text/event-stream"
        await response.prepare(request)
        for event in events:
            if event is BREAK:
                request.transport.close()
                return response
            if event is STALL:
                await self._stall(request)
            elif isinstance(event, asyncio.Event):
                await event.wait()
            elif isinstance(event, bytes):
                await response.write(event)
            else:
                await response.write(f": note\ndata: {json.dumps(event)}\n\n".encode())
        if not is_audio:
            await response.write(b"data: [DONE]\n\n")
        return response

    async def _stall(self, request):
        while request.transport is not None:
            await asyncio.sleep(0.01)
        self.hung_up += 1
        raise asyncio.CancelledError


@asynccontextmanager
async def openai_server(port=0):
    server, app = OpenAiServer(), web.Application()
    app.router.add_post("/v1/{path:.*}", server.handle)
    async with listening(app, "127.0.0.1", port, "") as address:
        server.url = f"http://{address}/v1"
        yield server
