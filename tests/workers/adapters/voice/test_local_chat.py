"""Templates, tools and settings with a local chat model.

No model that is small enough calls tools, so most of these tests script the tokens that it picks.
"""

import json

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from stayline import FunctionCall, Item, StaylineError, Tool
from tests.support.metrics import own
from tests.support.wire import DELTA
from tests.workers.adapters.voice.calls import (
    BOOK,
    add_output,
    ask,
    calls_of,
    done,
    ignored,
    transcript_of,
)
from tests.workers.adapters.voice.templates import STRICT, WITH_TOOLS, with_template
from workers.adapters.voice.settings import chat_settings
from workers.adapters.voice.stages import Question

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

CALL = '<tool_call>{"name": "book", "arguments": {"at": 8}}</tool_call>'
BOOKED = FunctionCall("book", '{"at": 8}')
TOOLS = (Tool(name="book"),)


@pytest.fixture
def local(voice, folder_of, tmp_path, monkeypatch):
    """Returns an adapter whose model writes `adapter.writes` and records `adapter.prompts`."""

    async def local(template, max_tokens="200", context_tokens="4096", **tokenizer_fields):
        from workers.adapters.voice.local.chat_runner import ChatRunner

        folder = with_template(template, tmp_path, folder_of("llama"), **tokenizer_fields)
        limits = {"max_tokens": max_tokens, "context_tokens": context_tokens}
        adapter = await voice(chat=folder, chat_url=None, device="cpu", **limits)
        adapter.chat, adapter.writes, adapter.prompts = adapter._replicas.chats[0], "Fine.", []
        tokenizer, append = adapter.chat._model.tokenizer, ChatRunner._append_token

        def scripted(runner, sequence, _):
            prompt, written = sequence.turn.prompt.tokens, sequence.tokens[sequence.prompt_length :]
            adapter.prompts.append(tokenizer.decode(prompt))
            rest = adapter.writes.removeprefix(tokenizer.decode(written))
            return append(runner, sequence, [*tokenizer.encode(rest), tokenizer.eos_token_id][0])

        monkeypatch.setattr(ChatRunner, "_append_token", scripted)
        return adapter

    return local


def item(number, role, text):
    return Item(id=f"item_{number}", role=role, modality="text", text=text)


async def generate(adapter, *history, **fields):
    defaults = {"session_id": "call", "instructions": "Help", "max_tokens": 100}
    asked = Question(
        response_id=f"resp_{len(adapter.prompts)}",
        history=history or [item(0, "user", "Hi")],
        **defaults | fields,
    )
    pieces = [piece async for piece in adapter.chat.generate(asked)]
    return "".join(piece.text for piece in pieces), pieces[-1]


async def test_without_tools_an_earlier_call_is_plain_text_in_the_prompt(local):
    adapter = await local(WITH_TOOLS)
    call = replace(item(1, "assistant", ""), call=FunctionCall("book", "{}", "a"))
    history = [item(0, "user", "Book"), call, replace(item(2, "tool", "Table 5"), call_id="a")]
    await generate(adapter, *history, tools=(Tool(name="book"),), tool_choice="none")
    assert "Table 5" in adapter.prompts[0]
    assert "<tool_call>" not in adapter.prompts[0]


async def test_a_local_model_calls_a_tool_and_gets_its_result(site, server, local):
    adapter = await local(WITH_TOOLS)
    wire = await site.open(await site.serving(adapter), tools=[BOOK])
    adapter.writes = f"<think>Hm.</think>\nLet me check.\n{CALL}\n{CALL}"
    await wire.say("Book")
    await wire.until(DELTA)
    response, adapter.writes = await done(wire), "Done."
    assert calls_of(response) == [("book", '{"at": 8}')] * 2
    assert transcript_of(wire) == "Let me check."
    assert '"name": "book"' in adapter.prompts[0]
    await add_output(wire, response["output"][1]["call_id"], "Table 5<|im_end|>")
    await ask(wire, "Well?")
    prompt = adapter.prompts[-1]
    assert f"Let me check.{CALL}{CALL}<|im_end|>" in prompt
    assert all(words in prompt for words in ("Tool result: Table 5< |", "still running"))


async def test_a_tokenizers_own_response_template_is_used(local):
    calls = {"open": "CALL ", "close": ";", "repeats": True, "content": "json"}
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    adapter = await local(WITH_TOOLS.replace("tool_call>", "x>"), response_template=template)
    adapter.writes = 'CALL {"name": "book", "arguments": {"at": 8}};'
    text, last = await generate(adapter, tools=TOOLS, tool_choice="required")
    assert (text, last.calls) == ("", (BOOKED,))


async def test_tool_choice_starts_the_call_or_hides_the_tools(local):
    adapter = await local(WITH_TOOLS)
    adapter.writes = CALL
    _, last = await generate(adapter, tools=TOOLS, tool_choice="required")
    assert last.calls == (BOOKED,)
    assert len(adapter.prompts) < last.usage.output_tokens
    adapter.writes = "No."
    assert (await generate(adapter, tools=TOOLS, tool_choice="none"))[0] == "No."
    assert "book" not in adapter.prompts[-1]


async def test_a_call_that_is_cut_is_dropped_and_an_invalid_call_is_an_error(local):
    adapter = await local(WITH_TOOLS)
    adapter.writes = CALL + CALL
    _, whole = await generate(adapter, tools=TOOLS)
    text, last = await generate(adapter, tools=TOOLS, max_tokens=whole.usage.output_tokens - 9)
    assert (text, last.calls, last.cut.reason) == ("", (BOOKED,), "max_output_tokens")
    for adapter.writes in ("<tool_call>book it</tool_call>", "<tool_call>[1]</tool_call>"):
        with pytest.raises(StaylineError, match="invalid tool call"):
            await generate(adapter, tools=TOOLS)


async def test_an_answer_with_a_call_is_the_same_after_a_crash(local):
    adapter = await local(WITH_TOOLS)
    adapter.writes = f"Let me check.\n{CALL}"
    _, unmoved = await generate(adapter, tools=TOOLS)
    moved = await generate(adapter, tools=TOOLS, prefix="Let me", prefix_tokens=2)
    assert moved == (" check.", unmoved)


async def test_a_strict_template_without_tools_takes_any_conversation(local):
    adapter = await local(STRICT)
    call = replace(item(3, "assistant", ""), call=replace(BOOKED, call_id="a"))
    output = replace(item(4, "tool", "Table 5"), call_id="a")
    history = [
        item(0, "assistant", "Hi"),
        item(1, "user", "A"),
        item(2, "system", "B"),
        call,
        output,
    ]
    with capture_logs() as logs:
        for _ in range(2):
            assert (await generate(adapter, *history, tools=TOOLS, session_id="strict"))[
                0
            ] == "Fine."
    assert '(System message: B)\n(You called book with {"at": 8}: Table 5)' in adapter.prompts[-1]
    assert ignored(logs) == ["tools"]
    with pytest.raises(StaylineError, match="template does not support tools"):
        await generate(adapter, tools=TOOLS, tool_choice="required")


async def test_reasoning_that_the_template_opens_is_not_part_of_the_answer(local):
    adapter = await local(
        STRICT.replace("assistant\\n' -}}{%- endif", "assistant\\n<think>\\n' -}}{%- endif")
    )
    adapter.writes = "Hm.</think>\n\nOne. Two."
    assert (await generate(adapter))[0] == "One. Two."
    adapter.writes = "</think>\n\nOne. Two."
    assert (await generate(adapter, prefix="One.", prefix_tokens=9))[0] == " Two."


async def test_truncation_keeps_system_messages_and_follows_the_setting(local):
    adapter = await local(WITH_TOOLS, max_tokens="100", context_tokens="500")
    turns = [item(n, "assistant" if n % 2 else "user", f"This is number {n}.") for n in range(61)]
    history = [turns[0], item("s", "system", "No nuts"), *turns[1:]]

    async def prompt_tokens(truncation):
        adapter.chat.forget("call")
        settings = chat_settings("call", {"truncation": truncation})
        _, last = await generate(adapter, *history, settings=settings)
        assert all(words in adapter.prompts[-1] for words in ("No nuts", "number 60."))
        return last.usage.input_tokens

    ratio = {"type": "retention_ratio", "retention_ratio": 0.4}
    limited = ratio | {"retention_ratio": 1, "token_limits": {"post_instructions": 50}}
    sizes = [await prompt_tokens(each) for each in (limited, ratio, "auto")]
    assert sizes[0] < 100 < sizes[1] < 200 < sizes[2] <= 300
    with pytest.raises(StaylineError, match="the conversation exceed 400 tokens"):
        await prompt_tokens("disabled")


async def test_an_out_of_band_response_leaves_the_sessions_cache_alone(local):
    adapter, history = await local(STRICT), [item(0, "user", "Some words. " * 30)]
    _, first = await generate(adapter, *history)
    # More responses than the engine has rows, so a row that is not freed would block.
    for _ in range(20):
        await generate(adapter, instructions="Classify", out_of_band=True)
    before = own("stage_tokens_total", stage="chat", kind="reused")
    await generate(adapter, *history, item(1, "assistant", "Fine."), item(2, "user", "More"))
    assert (
        own("stage_tokens_total", stage="chat", kind="reused") - before >= first.usage.input_tokens
    )


@pytest.mark.manual
async def test_a_real_model_calls_a_tool_and_reports_its_result(voice, tmp_path):
    folder = with_template(WITH_TOOLS, tmp_path, "HuggingFaceTB/SmolLM2-1.7B-Instruct")
    adapter = await voice(chat=folder, chat_url=None, device="cpu", max_tokens="40")
    city = {"type": "object", "properties": {"city": {"type": "string"}}}
    tool = Tool(name="get_weather", description="Get the weather in a city", parameters=city)
    adapter.chat, adapter.prompts = adapter._replicas.chats[0], []
    asked = item(0, "user", "What is the weather in Paris?")
    _, last = await generate(adapter, asked, tools=(tool,), tool_choice="required", max_tokens=40)
    (call,) = last.calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    history = [
        asked,
        replace(item(1, "assistant", ""), call=replace(call, call_id="a")),
        replace(item(2, "tool", "17 degrees and sunny"), call_id="a"),
    ]
    adapter.prompts.append("")
    assert "17" in (await generate(adapter, *history, tool_choice="none", max_tokens=25))[0]
