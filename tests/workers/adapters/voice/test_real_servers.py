"""The stages over HTTP against llama.cpp and `transformers serve`, with real models."""

import json
import shutil
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from stayline_cli.local.child import Child
from stayline_cli.local.redis import free_port
from tests.support.models import SMALLEST_CHAT
from tests.support.sound import sentence
from tests.support.waiting import until
from tests.workers.adapters.voice.calls import (
    BOOK,
    add,
    add_output,
    ask,
    calls_of,
    done,
    failure,
)
from tests.workers.adapters.voice.gguf_file import write_gguf
from tests.workers.adapters.voice.templates import STRICT, WITH_TOOLS, model_folder, with_template

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

needs_llama = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")

# The tests share two cores with others, so a real model can be slow.
PATIENT = {"timeout": "120", "max_tokens": "16"}
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    write_gguf(model_folder(SMALLEST_CHAT), path := tmp_path_factory.mktemp("gguf") / "chat.gguf")
    yield str(path)
    path.unlink()


@asynccontextmanager
async def running(*command):
    """Start a server without waiting for it. Loading the adapter must do the waiting."""
    port = str(free_port())
    child = await Child.start("server", [*command, "--host", "127.0.0.1", "--port", port], QUIET)
    child.url = f"http://127.0.0.1:{port}/v1"
    try:
        yield child
    finally:
        await child.kill()
        print(*list(child.lines)[-60:], sep="\n")


def llama(gguf, template):
    flags = ["--ctx-size", "512", "--parallel", "1", "--threads", "1", "--offline"]
    return running("llama-server", "-m", gguf, "--jinja", "--chat-template", template, *flags)


def transformers_serve(model):
    return running(
        str(Path(sys.executable).with_name("transformers")), "serve", model, "--dtype=float32"
    )


def text_of(response):
    return response["output"][0]["content"][0]["text"]


async def answer(wire, text=None):
    """Return the text of an answer, which the low token limit may cut."""
    await (wire.say(text) if text else wire.send("response.create"))
    response = await done(wire)
    assert response["status"] != "failed"
    return text_of(response)


async def check_a_conversation_that_breaks_the_templates_rules(wire):
    assert await answer(wire)
    await wire.say("I have a question.", respond=False)
    assert "Paris" in await answer(wire, "What is the capital of France?")
    await add(wire, "system", "Answer in one sentence.")
    call = {"type": "function_call", "name": "book", "arguments": "{}", "call_id": "call_1"}
    await wire.send("conversation.item.create", item=call)
    await add_output(wire, "call_1", "Booked")
    assert "Rome" in await answer(wire, "What is the capital of Italy?")


@needs_llama
async def test_llama_cpp_with_a_strict_template_and_a_small_context(site, voice, gguf):
    async with llama(gguf, STRICT) as server:
        url = await site.serving(await voice(chat_url=server.url, **PATIENT))
        wire = await site.open(url, modalities=["text"], temperature=0)
        await check_a_conversation_that_breaks_the_templates_rules(wire)
        await wire.say("word " * 1000)
        assert (await failure(wire))["code"] == "context_length_exceeded"
        for _ in range(12):
            await wire.say("It is a fine day today. " * 5, respond=False)
            await add(wire, "assistant", "Yes.")
        assert "Madrid" in await answer(wire, "What is the capital of Spain?")
        await wire.say("Tell me a long story about a fox.")
        response = await done(wire)
        assert (response["status"], response["usage"]["output_tokens"]) == ("incomplete", 16)


@needs_llama
@pytest.mark.manual
async def test_llama_cpp_calls_a_tool_and_takes_its_result(site, voice, gguf):
    day = {"type": "object", "properties": {"day": {"enum": ["Monday"]}}, "required": ["day"]}
    async with llama(gguf, WITH_TOOLS) as server:
        adapter = await voice(chat_url=server.url, chat_extra='{"temperature": 0}', timeout="120")
        wire = await site.ga(await site.serving(adapter))
        tools = {"tools": [BOOK | {"parameters": day}], "parallel_tool_calls": False}
        await wire.update(output_modalities=["text"], tool_choice="required", **tools)
        # So small a model needs examples.
        for id in ("call_1", "call_2"):
            await wire.say("Book for Monday.", respond=False)
            call = {"type": "function_call", "name": "book", "arguments": '{"day": "Monday"}'}
            await wire.send("conversation.item.create", item=call | {"call_id": id})
            await add_output(wire, id, "Booked")
            await add(wire, "assistant", "Done.")
        response = await ask(wire, "Book for Monday.")
        ((name, arguments),) = calls_of(response)
        assert (name, json.loads(arguments)) == ("book", {"day": "Monday"})
        await wire.update(tool_choice="none", max_output_tokens=8)
        assert await answer(wire, "Are you there?")
        await add_output(wire, response["output"][-1]["call_id"], "Booked")
        assert await answer(wire)


@needs_llama
@pytest.mark.manual
async def test_a_fallback_finishes_the_answer_of_a_killed_llama_cpp(site, voice, gguf):
    async with llama(gguf, STRICT) as first, llama(gguf, STRICT) as second:
        fallbacks = json.dumps([{"url": second.url, "model": "spare"}])
        options = PATIENT | {"max_tokens": "60", "chat_fallbacks": fallbacks}
        adapter = await voice(chat_url=first.url, **options)
        breakers = adapter._replicas.chats[0]._breakers.values()
        await until(lambda: not any(breaker.is_testing for breaker in breakers))
        wire = await site.open(await site.serving(adapter), modalities=["text"], temperature=0)
        await wire.say("Tell me a long story about a fox.")
        await wire.until("response.output_text.delta")
        await first.kill()
        assert text_of(await done(wire)) == wire.text
        assert [bool(breaker.failure) for breaker in breakers] == [True, False]
        assert "Paris" in await answer(wire, "What is the capital of France?")


@pytest.mark.manual
async def test_transformers_serve_with_a_strict_template(site, voice, tmp_path):
    async with transformers_serve(model := with_template(STRICT, tmp_path)) as server:
        url = await site.serving(await voice(chat_url=server.url, chat=model, **PATIENT))
        wire = await site.open(url, modalities=["text"], temperature=0)
        await check_a_conversation_that_breaks_the_templates_rules(wire)


@pytest.mark.manual
async def test_transformers_serve_streams_a_transcript(site, voice):
    async with transformers_serve(model := "openai/whisper-tiny") as server:
        wire = await site.ga(
            await site.serving(await voice(stt_url=server.url, stt=model, **PATIENT))
        )
        await wire.update(
            audio={"input": {"turn_detection": None, "transcription": {"language": "en"}}}
        )
        await wire.append(sentence(silence=0))
        await wire.send("input_audio_buffer.commit")
        event = await wire.until("conversation.item.input_audio_transcription.completed")
    assert event["transcript"].lower().startswith("he was not")
    assert "young man" in event["transcript"]
    assert len(wire.all("conversation.item.input_audio_transcription.delta")) > 1
