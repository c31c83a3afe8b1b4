"""The guide's booking agent, called by the openai SDK, books once although its worker is killed."""

import asyncio
import base64
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from openai import AsyncOpenAI

from broker.schema.keys import process_name
from stayline import FunctionCall
from stayline_cli.local.child import Child
from stayline_cli.local.redis import free_port
from tests.support.adapters import Puppet
from tests.support.command import listing, stayline
from tests.support.openai_server import openai_server, saying
from tests.support.proxy import proxied
from tests.support.sound import sentence
from tests.support.waiting import until
from tests.support.webhooks import SECRET
from tests.workers.adapters.voice.calls import calling

EXAMPLES = Path(__file__).parents[2] / "examples"
GREETING, GOODBYE = (
    "Hello, this is the restaurant. How can I help?",
    "Thank you for calling. Goodbye!",
)
# The example's own tool runs. This subclass only kills its process just before or just after.
DYING = f"""
import os, sys
sys.path.append({str(EXAMPLES)!r})
import booking

class Booking(booking.Booking):
    def execute(self, statement, *values):
        self.die("before", values)
        super().execute(statement, *values)
        self.die("after", values)

    def die(self, moment, values):
        if values and not os.path.exists(marker := f"{{self.database}}.{{moment}}"):
            open(marker, "w").close()
            os.kill(os.getpid(), 9)
"""


def chat(body):
    last = body["messages"][-1]
    if last["role"] == "tool":
        return saying("Your table is booked.")
    if last["content"] == "That is all":
        return calling("end_call")
    return calling("book", name="Ann", time="19:00", people=4)


def options(server, database):
    stages = ("stt", "chat", "tts")
    urls = [f"-o{stage}_url={server.url}" for stage in stages]
    return [*urls, *(f"-o{stage}=any" for stage in stages), f"-odatabase={database}"]


@pytest.fixture
async def server():
    async with openai_server() as server:
        server.chat = chat
        yield server


@pytest.fixture
async def receiver():
    command = [sys.executable, EXAMPLES / "webhook_receiver.py", port := str(free_port())]
    child = await Child.start("receiver", command, {"STAYLINE_WEBHOOK_SECRET": SECRET})
    child.url = f"http://127.0.0.1:{port}/"
    yield child
    await child.kill()


@pytest.mark.slow
async def test_the_agent_greets_books_once_hangs_up_and_posts_its_transcript(
    stack, store, server, receiver, tmp_path
):
    (file := tmp_path / "dying.py").write_text(DYING)
    flags = options(server, database := tmp_path / "bookings.db")
    stack.environment["STAYLINE_WEBHOOK_SECRET"] = SECRET
    gateway, *workers = await asyncio.gather(
        stack.gateway(f"--webhook-url={receiver.url}"),
        *(stack.worker(f"{file}:Booking", *flags) for _ in range(3)),
    )
    assert {row["adapter_version"] for row in await listing(stack.redis, "workers")} == {"1"}
    base_url, said = f"{gateway.url.replace('ws', 'http')}/v1", []
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        body = {
            "session": {"type": "realtime", "model": "booking"},
            "extra_body": {"trusted": False},
        }
        secret = (await client.realtime.client_secrets.create(**body)).value
    async with (
        AsyncOpenAI(base_url=base_url, api_key=secret) as client,
        client.realtime.connect(model="booking") as call,
    ):
        async for event in call:
            assert event.type != "error", event
            if event.type == "session.created":
                id = event.session.id
            elif event.type == "response.output_audio_transcript.done":
                said.append(event.transcript)
                if len(said) == 1:
                    await call.input_audio_buffer.append(
                        audio=base64.b64encode(sentence()).decode()
                    )
                elif len(said) == 2:
                    # Once the result is recorded, no worker may run the tool again.
                    await stack.worker(f"{file}:Booking", *flags)
                    await stack.nodes[process_name((await store.lease(id)).worker)].process.kill()
                    content = [{"type": "input_text", "text": "That is all"}]
                    item = {"type": "message", "role": "user", "content": content}
                    await call.conversation.item.create(item=item)
                    await call.response.create()
    assert said == [GREETING, "Your table is booked.", GOODBYE]
    assert not any(worker.process.running for worker in workers)
    with closing(sqlite3.connect(database)) as bookings:
        assert [row[1:] for row in bookings.execute("SELECT * FROM bookings")] == [
            ("Ann", "19:00", 4)
        ]
    await receiver.line_with("Ended: 'agent_hangup'")
    assert [line.partition(": ")[2].strip("'") for line in receiver.lines][:-1] == [
        *(GREETING, "What time is it?", "book", "Booked", "Your table is booked."),
        *("That is all", "end_call", "Done", GOODBYE),
    ]


async def test_the_agent_passes_check_adapter(server, tmp_path):
    server.chat = lambda body: saying("For how many?")
    flags = options(server, tmp_path / "bookings.db")
    result = await stayline("check-adapter", f"{EXAMPLES}/booking.py:Booking", *flags)
    assert (result.status, "did not repeat its opening" in result.out) == (0, True), result


async def test_the_backend_example_answers_a_tool_after_its_gateway_is_killed(stack, site):
    url = await site.serving(model := Puppet())
    caller, gateway = await site.ga(url), await stack.gateway()
    async with proxied(gateway.url) as balancer:
        variables = {
            "OPENAI_BASE_URL": f"{balancer.url.replace('ws', 'http')}/v1",
            "OPENAI_API_KEY": "a",
        }
        command = [sys.executable, EXAMPLES / "backend.py", caller.session_id]
        backend = await Child.start("backend", command, variables)
        try:
            await backend.line_with("Ready")
            balancer.aim_at(url)
            await gateway.process.kill()
            await caller.say("Time?")
            model.play(FunctionCall("clock"), None)
            (second,) = await until(lambda: model.told["respond"][1:])
            assert [item.role for item in second.history] == ["user", "assistant", "tool"]
            await site.store.end(caller.session_id, "test_over")
            assert await backend.wait() == 0
        finally:
            await backend.kill()
