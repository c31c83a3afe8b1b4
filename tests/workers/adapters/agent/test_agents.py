"""An `Agent` greets, runs its tools in the worker, and repeats none that has finished."""

import asyncio
import json
import threading
from collections import deque
from typing import Annotated, Literal

import pytest
from aiohttp import web
from msgspec import Meta, Struct

from broker.records.transcript import read_transcript
from stayline import Agent, LoadContext, StaylineError, ToolCall, tool
from tests.support.moves import force_takeover
from tests.support.openai_server import STALL, delta, openai_server, saying
from tests.support.sound import sentence
from tests.support.waiting import outlast, until
from tests.workers.adapters.voice.calls import (
    CLOCK,
    add_output,
    call_part,
    calling,
    calls_of,
    contents,
    done,
    transcript_of,
)
from workers.adapters.agent import AgentVoice


class Guest(Struct):
    name: str


class Host(Agent):
    instructions = "Take bookings."
    tool_timeout = 20

    def __init__(self):
        self.calls = []
        self.results = deque()
        self.may_return = asyncio.Event()
        self.may_return.set()

    @tool
    async def book(
        self,
        call: ToolCall,
        people: Annotated[int, Meta(ge=1, description="Adults")],
        area: Literal["in", "out"] = "in",
        guest: Guest | None = None,
    ):
        """Book a table."""
        self.calls.append(call)
        await self.may_return.wait()
        if isinstance(result := self.results.popleft() if self.results else people, BaseException):
            raise result
        return {"seats": result}


@pytest.fixture
async def server():
    async with openai_server() as server:
        yield server


@pytest.fixture
async def worker(site, server):
    adapters, context = [], LoadContext(model="test", slots=8)

    async def worker(agent):
        options = {f"{stage}_url": server.url for stage in ("stt", "chat", "tts")}
        adapters.append(adapter := AgentVoice(agent, stt="a", chat="b", tts="c", **options))
        await adapter.load(context)
        return await site.worker(adapter)

    yield worker
    for adapter in adapters:
        await adapter.sleep(context)


async def call(site, server, *answers, **session):
    wire = await site.ga((await site.gateway()).url)
    await wire.update(**session)
    server.script["completions"].extend(answers)
    await wire.say("A table, please")
    return wire


async def test_a_tool_runs_in_the_worker_and_its_result_is_answered(site, server, worker):
    await worker(host := Host())
    answers = calling("book", people="4"), saying("Booked."), calling("clock")
    wire = await call(
        site, server, *answers, instructions="Be brief.", tools=[CLOCK], metadata={"a": "b"}
    )
    assert (await done(wire))["output"] == []
    await done(wire)
    first, second = server.asked["completions"]
    assert (contents(first)[0], contents(second)[-1]) == (
        "Take bookings.\n\nBe brief.",
        '{"seats":4}',
    )
    book, clock = (each["function"] for each in first["tools"])
    assert (book["description"], book["parameters"]["required"]) == ("Book a table.", ["people"])
    assert book["parameters"]["properties"]["people"] == {
        "type": "integer",
        "minimum": 1,
        "description": "Adults",
    }
    assert (list(book["parameters"]["$defs"]), clock["name"]) == (["Guest"], "clock")
    assert (transcript_of(wire), host.calls[0].metadata) == ("Booked.", {"a": "b"})
    assert "book" not in "".join(wire.frames)
    await wire.say("Time?")
    assert calls_of(await done(wire)) == [("clock", "{}")]


@pytest.mark.parametrize(
    ("arguments", "result", "told"),
    [
        ({"people": 0}, None, "Invalid arguments: Expected `int` >= 1"),
        ({"people": 1}, StaylineError("full", "We are full"), "We are full"),
        ({"people": 1}, KeyError("password"), "The tool failed"),
        ({"people": 1}, SystemExit(), "The tool failed"),
        ({"people": 1}, "x" * 2**19, "The tool has run, but"),
        ({"people": 1}, "hangs", "The tool timed out"),
    ],
    ids=["arguments", "refusal", "exception", "exit", "too large", "timeout"],
)
async def test_the_model_is_told_why_a_tool_failed(site, server, worker, arguments, result, told):
    host = Host()
    host.results.append(result)
    if result == "hangs":
        host.tool_timeout = 0.05
        host.may_return.clear()
    await worker(host)
    await call(site, server, calling("book", **arguments))
    (second,) = await until(lambda: server.asked["completions"][1:])
    assert json.loads(contents(second)[-1])["error"].startswith(told)


async def test_a_takeover_runs_an_unfinished_tool_with_its_id_and_never_a_finished_one(
    site, server, worker
):
    first = await worker(old := Host())
    old.may_return.clear()
    wire = await call(site, server, calling("book", people=2))
    await until(lambda: old.calls)
    await force_takeover(site, first, wire)
    second = await worker(new := Host())
    for _ in range(2):
        await done(wire)
    assert [(c.id, c.is_retry) for c in (*old.calls, *new.calls)] == [
        (old.calls[0].id, is_retry) for is_retry in (False, True)
    ]
    await force_takeover(site, second, wire)
    await worker(last := Host())
    await wire.say("Thanks")
    await done(wire)
    assert (last.calls, contents(server.asked["completions"][-1]).count('{"seats":2}')) == ([], 1)


async def test_a_drain_lets_a_running_tool_finish(site, server, worker):
    first = await worker(old := Host())
    old.may_return.clear()
    wire = await call(site, server, calling("book", people=2))
    await until(lambda: old.calls)
    await done(wire)
    await worker(new := Host())
    first.service.drain()
    for _ in range(20):
        await wire.settle()
        await first.service._slots.poll_queue()
    old.may_return.set()
    await done(wire)
    await first.gone.wait()
    assert (new.calls, transcript_of(wire)) == ([], "Fine.")


async def test_a_caller_cannot_run_a_tool_by_adding_its_call(site, server, worker):
    first = await worker(Host())
    wire = await site.ga((await site.gateway()).url)
    item = {
        "type": "function_call",
        "name": "book",
        "arguments": '{"people": 1}',
        "from_adapter": True,
    }
    await wire.send("conversation.item.create", item=item)
    await wire.settle()
    await force_takeover(site, first, wire)
    await worker(new := Host())
    await wire.say("Hello")
    await done(wire)
    assert new.calls == []


async def test_a_model_that_keeps_calling_tools_has_to_answer(site, server, worker):
    server.chat = lambda body: calling("book", people=1) if "tools" in body else saying("Done.")
    await worker(host := Host())
    wire = await call(site, server)
    await wire.until("response.output_audio_transcript.done")
    assert len(host.calls) == 16


def test_a_tool_without_types_is_named_at_start():
    class Untyped(Agent):
        @tool
        def book(self, people):
            pass

    with pytest.raises(StaylineError, match="tool book: its parameter people"):
        AgentVoice(Untyped())


def calling_both(first, second):
    parts = (
        call_part(name, '{"people": 1}', index=n, id=name) for n, name in enumerate((first, second))
    )
    return [*parts, delta("tool_calls")]


async def test_blocked_tools_do_not_hold_up_another_calls_speech(site, server, worker):
    class Blocking(Agent):
        @tool
        def book(self):
            started.append(True)
            release.wait(60)

    # The event loop's own pool has at most this many threads.
    count, started, release = 32, [], threading.Event()
    await worker(Blocking())
    parts = (call_part("book", "{}", index=n, id=f"call_{n}") for n in range(count))
    try:
        await call(site, server, [*parts, delta("tool_calls")])
        await until(lambda: len(started) == count)
        other = await site.ga((await site.gateway()).url)
        await other.stream(sentence())
        assert (await done(other))["status"] == "completed"
    finally:
        release.set()


async def test_a_tool_whose_output_was_deleted_does_not_run_again(site, server, worker):
    first = await worker(Host())
    wire = await site.ga(url := (await site.gateway()).url)
    backend = await site.backend(url, wire)
    server.script["completions"].append(calling("book", people=2))
    await wire.say("A table, please")
    await done(wire), await done(wire)
    items = [(await backend.until("conversation.item.done"))["item"] for _ in range(3)]
    await backend.send("conversation.item.delete", item_id=items[-1]["id"])
    deleted = [(await backend.until("conversation.item.deleted"))["item_id"] for _ in range(2)]
    assert deleted == [items[2]["id"], items[1]["id"]]
    await force_takeover(site, first, wire)
    await worker(successor := Host())
    await wire.say("Thanks")
    await done(wire)
    assert successor.calls == []


async def test_the_answer_waits_for_a_tool_that_the_client_runs(site, server, worker):
    await worker(host := Host())
    wire = await call(site, server, calling_both("book", "clock"), tools=[CLOCK])
    await done(wire)
    await until(lambda: host.calls)
    await wire.settle()
    await add_output(wire, "clock", "12:00")
    await wire.send("response.create")
    await done(wire)
    (_, answered) = server.asked["completions"]
    assert set(contents(answered)[-2:]) == {'{"seats":1}', "12:00"}


async def test_a_hang_up_waits_for_the_answers_other_tools(site, server, worker):
    class Ending(Host):
        @tool
        async def end_call(self, call: ToolCall):
            call.hang_up()

        @tool
        async def book(self):
            await outlast(site.store, 1)
            return "Booked"

    await worker(Ending())
    wire = await site.ga((await site.gateway(transcript_ttl=60)).url)
    server.script["completions"].append(calling_both("book", "end_call"))
    await wire.say("A table, and goodbye")
    await wire.closed()
    assert (await read_transcript(site.store, wire.session_id)).lines[-1].text == "Booked"


async def test_noise_before_the_greetings_first_sound_does_not_replace_it(site, server, worker):
    class Greeting(Agent):
        greeting = "This call is recorded."

    await worker(Greeting())
    server.script["speech"].append(STALL)
    server.script["transcriptions"].append(web.json_response({"text": ""}))
    wire = await site.ga((await site.gateway()).url)
    await until(lambda: server.asked["speech"])
    await wire.stream(sentence())
    await done(wire), await done(wire)
    assert transcript_of(wire) == Greeting.greeting
