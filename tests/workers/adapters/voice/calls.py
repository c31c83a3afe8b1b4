"""Steps that the tests of the `voice` adapter share."""

import json

from tests.support.openai_server import delta
from tests.support.sound import sentence

TRANSCRIPT_DELTA = "response.output_audio_transcript.delta"
CLOCK = {"type": "function", "name": "clock", "parameters": {"type": "object"}}
BOOK = {"type": "function", "name": "book", "parameters": {"type": "object"}}


async def done(wire):
    return (await wire.until("response.done"))["response"]


async def ask(wire, text):
    await wire.say(text)
    response = await done(wire)
    assert response["status"] == "completed", response
    return response


async def failure(wire):
    """Read a response that must fail, and return its error."""
    if not wire.speaks_ga:
        await wire.error()
    response = await done(wire)
    assert response["status"] == "failed"
    return response["status_details"]["error"]


async def speak(wire):
    await wire.append(sentence(silence=0))
    await wire.commit()


async def add(wire, role, text):
    kind = "output_text" if role == "assistant" else "input_text"
    item = {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}
    await wire.send("conversation.item.create", item=item)


async def add_output(wire, call_id, output):
    item = {"type": "function_call_output", "call_id": call_id, "output": output}
    await wire.send("conversation.item.create", item=item)


def call_part(name=None, arguments=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}} | fields])


def calling(name, /, id="call_1", **arguments):
    return [call_part(name, json.dumps(arguments), index=0, id=id), delta("tool_calls")]


def calls_of(response):
    return [(item["name"], item["arguments"]) for item in response["output"] if "call_id" in item]


def transcript_of(wire):
    return "".join(event["delta"] for event in wire.all(TRANSCRIPT_DELTA))


def contents(body):
    return [message["content"] for message in body["messages"]]


def roles(body):
    return [message["role"] for message in body["messages"]]


def ignored(logs):
    return [name for log in logs if log["event"] == "settings ignored" for name in log["fields"]]
