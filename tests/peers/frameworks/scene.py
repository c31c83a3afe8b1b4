"""Workers that run a framework's bot on scripted model servers, and a caller on the openai SDK."""

import asyncio
import base64
import json
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import numpy as np
from aiohttp import web
from openai import AsyncOpenAI
from websockets import ConnectionClosed

from broker.schema.keys import process_name
from tests.support.adapters import FORMAT
from tests.support.openai_server import STALL, delta, saying
from tests.support.sound import as_pcm16, sentence
from tests.support.waiting import until
from tests.workers.adapters.voice.calls import calling

BOTS = Path(__file__).with_name("bots")
OPTIONS = {"pipecat": "bot", "livekit": "agent"}
GREETING, GOODBYE = "Good morning.", "Thank you, goodbye."
STORY = (
    "Once a fox lived under an old barn. Every night she went hunting by the river. "
    "One winter brought deep snow. So then all her cubs slept until spring."
)
SECONDS_A_LETTER = 0.03
# The recording without its one pause, at which a detector may or may not split it.
SPEECH = (
    sentence(silence=0)[: FORMAT.byte_count(0.88)] + sentence(silence=0)[FORMAT.byte_count(1.17) :]
)
_FRAME_SECONDS = 0.04
_WORDS = ("response.output_audio_transcript.delta", "response.output_text.delta")


def text_of(message):
    if calls := message.get("tool_calls"):
        return calls[0]["function"]["name"]
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def chat(body):
    """Answer by the last message, so that an answer shows what the model was asked."""
    role, text = body["messages"][-1]["role"], text_of(body["messages"][-1])
    if role == "tool":
        result = text.strip('"')
        events = saying("It was cut off." if "restart" in text else f"Done: {result}.")
    elif text.startswith("Use "):
        name, id = text.split()[1], f"call_{len(body['messages'])}"
        events = calling(name, id, **({"name": "Ann"} if name == "book" else {}))
    else:
        events = saying(*{"Greet": [GREETING], "Story": STORY}.get(text, f"You said {text}."))
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
    chunks = [delta(role="assistant"), *events, {"choices": [], "usage": usage}]
    return [{"id": "chat_1", "model": "any", **chunk} for chunk in chunks]


def speech(body):
    count = round(len(body["input"].strip()) * SECONDS_A_LETTER * FORMAT.sample_rate)
    samples = np.random.default_rng(0).uniform(-0.3, 0.3, count)
    return web.Response(
        body=as_pcm16(samples), content_type="audio/pcm", headers={"x-request-id": "1"}
    )


class Scene:
    def __init__(self, framework, python, stack, store, server):
        self.framework, self.stack, self.store, self.server = framework, stack, store, server
        self.python = python
        self.transcript = ""
        """What the transcriber hears in the recorded sentence, if it gets the whole of it."""
        self.stalled_sentence = None
        """The speech server never answers the next request that has these words."""
        server.chat = chat
        server.rules["speech"] = self._speak
        server.rules["transcriptions"] = self._transcribe
        server.rules["notes"] = lambda _: None if server.script["notes"] else web.Response()

    def _speak(self, body):
        if self.stalled_sentence and self.stalled_sentence in body["input"]:
            self.stalled_sentence = None
            return STALL
        return speech(body)

    def _transcribe(self, body):
        samples, rate = body["file"]
        loud = np.flatnonzero(np.abs(samples) > 0.05)
        is_whole = len(loud) and (loud[-1] - loud[0]) / rate > 1.9
        return web.json_response({"text": self.transcript if is_whole else "A fragment"})

    async def worker(self, file=None):
        file = file or BOTS / f"on_{self.framework}.py"
        option = f"-o{OPTIONS[self.framework]}={file}"
        # Tests share two cores, so a busy worker must not be taken for a dead one.
        flags = (option, "--model=bot", "--liveness-timeout=30")
        return await self.stack.worker(self.framework, *flags, python=self.python)

    async def worker_of(self, caller):
        return self.stack.nodes[process_name((await self.store.lease(caller.id)).worker)].process

    def messages(self, having=""):
        """Return the messages of the last prompt that has this text."""
        prompts = (body["messages"] for body in reversed(self.server.asked["completions"]))
        return next(messages for messages in prompts if having in str(messages))

    def prompt(self, having=""):
        """Return that prompt without its system messages. Adjacent answers are joined."""
        turns = []
        for message in self.messages(having):
            role = "call" if message.get("tool_calls") else message["role"]
            text = text_of(message).strip('" ')
            if turns and role == turns[-1][0] == "assistant":
                text = f"{turns.pop()[1]} {text}"
            if role not in ("system", "developer"):
                turns.append((role, text))
        return turns

    def notes(self, key):
        return [body[key] for body in self.server.asked["notes"] if key in body]

    @asynccontextmanager
    async def call(self, gateway, *, has_microphone=True, **session):
        base_url = f"{gateway.url.replace('ws', 'http')}/v1"
        transcription = {"audio": {"input": {"transcription": {"model": "any"}}}}
        async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
            settings = {"type": "realtime", "model": "bot", **transcription, **session}
            secret = await client.realtime.client_secrets.create(session=settings)
            async with client.with_options(api_key=secret.value).realtime.connect(
                model="bot"
            ) as connection:
                caller = Caller(self, client, connection)
                jobs = [caller.listen(), *([caller.send_audio()] if has_microphone else [])]
                tasks = [asyncio.create_task(job) for job in jobs]
                try:
                    caller.id = (await caller.until("session.created"))["session"]["id"]
                    yield caller
                finally:
                    for task in tasks:
                        task.cancel()
                    await asyncio.gather(*tasks, return_exceptions=True)


class Caller:
    def __init__(self, scene, client, connection):
        self.client, self.connection = client, connection
        self.events = []
        self.is_closed = False
        self.unsent = bytearray()
        self._scene = scene

    async def listen(self):
        with suppress(ConnectionClosed):
            async for event in self.connection:
                self.events.append(json.loads(event.to_json(warnings=False)))
        self.is_closed = True

    async def send_audio(self):
        size, due = FORMAT.byte_count(_FRAME_SECONDS), time.monotonic()
        while not self.is_closed:
            frame, self.unsent[:size] = bytes(self.unsent[:size]).ljust(size, b"\0"), b""
            await self.connection.input_audio_buffer.append(audio=base64.b64encode(frame).decode())
            due += _FRAME_SECONDS
            await asyncio.sleep(due - time.monotonic())

    def speak(self, transcript):
        self._scene.transcript = transcript
        self.unsent += SPEECH

    async def type(self, text):
        content = [{"type": "input_text", "text": text}]
        item = {"type": "message", "role": "user", "content": content}
        await self.connection.conversation.item.create(item=item)
        await self.connection.response.create()

    def all(self, type):
        return [event for event in self.events if event["type"] == type]

    async def until(self, type, count=1):
        return (await until(lambda: self.all(type)[count - 1 :]))[0]

    @property
    def answers(self):
        """The words of each response that has any."""
        texts = {}
        for event in (event for event in self.events if event["type"] in _WORDS):
            texts[event["response_id"]] = texts.get(event["response_id"], "") + event["delta"]
        return [text.strip() for text in texts.values()]

    @property
    def transcripts(self):
        events = self.all("conversation.item.input_audio_transcription.completed")
        return [event["transcript"] for event in events]

    @property
    def audio_seconds(self):
        deltas = self.all("response.output_audio.delta")
        return FORMAT.seconds(sum(len(base64.b64decode(event["delta"])) for event in deltas))

    async def hears(self, text):
        """Wait until the last response has ended with this text."""

        def has_heard():
            is_quiet = len(self.all("response.created")) == len(self.all("response.done"))
            return is_quiet and self.answers and self.answers[-1].endswith(text)

        try:
            await until(has_heard)
        except AssertionError:
            raise AssertionError(
                f"Never heard {text!r}: {self.answers} {self.transcripts}"
            ) from None
        assert not self.all("error")
