"""One bad turn costs one turn: nothing that a server refuses stays in the way of later turns."""

import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from stayline import FunctionCall, Item
from tests.support.moves import force_takeover
from tests.support.openai_server import delta, refusal
from tests.support.sound import sentence
from tests.workers.adapters.voice.calls import (
    BOOK,
    add,
    add_output,
    ask,
    calling,
    contents,
    done,
    failure,
    ignored,
    roles,
    speak,
)
from workers.adapters.voice.history import to_leave_out, without
from workers.adapters.voice.messages import FORMS, to_messages

KNOWN = "This model's maximum context length is 8 tokens, and max_tokens is too large"
UNKNOWN = "The input token count exceeds the maximum number allowed"


def alternates(messages):
    """Mistral's rules: users and assistants take turns, and an assistant follows tool results."""
    order = "".join(message["role"][0] for message in messages)
    ids = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    return bool(re.fullmatch("s?u(au|at+)*", order)) and all(len(id) == 9 for id in ids)


def limited(characters, message, status=400):
    return lambda b: refusal(message, status) if len("".join(contents(b))) > characters else None


@pytest.fixture
async def wire(site, voice):
    wire = await site.ga(await site.serving(await voice()))
    await wire.update(instructions="Help", tools=[BOOK], output_modalities=["text"])
    return wire


async def test_a_clip_that_the_transcriber_refuses_costs_one_turn(site, server, voice):
    server.rules["transcriptions"] = lambda b: (
        refusal("Short") if len(b["file"][0]) < 1600 else None
    )
    wire = await site.open(await site.serving(await voice()))
    await wire.append(sentence()[48_000:50_880])
    await wire.commit()
    await wire.until("conversation.item.input_audio_transcription.failed")
    assert (await done(wire))["status"] == "completed"
    assert "say it again" in contents(server.asked["completions"][0])[-1]
    await ask(wire, "Typed")
    await speak(wire)
    assert (await done(wire))["status"] == "completed"
    assert contents(server.asked["completions"][2])[-3:] == ["Typed", "Fine.", "What time is it?"]
    assert len(server.asked["transcriptions"]) == 2


async def test_a_greeting_and_two_turns_in_a_row_need_no_second_request(server, wire):
    server.rules["completions"] = lambda b: None if alternates(b["messages"]) else refusal("No")
    for _ in range(2):
        await wire.send("response.create")
        await done(wire)
    await wire.say("One", respond=False)
    await ask(wire, "Two")
    _, _, last = server.asked["completions"]
    assert contents(last)[2:] == ["Fine. Fine.", "One\nTwo"]


@pytest.mark.parametrize(
    ("status", "message"), [(400, "No"), (500, "Jinja Exception: no"), (500, "Error")]
)
async def test_a_strict_template_gets_system_messages_and_tools(server, wire, status, message):
    server.rules["completions"] = lambda b: (
        None if alternates(b["messages"]) else refusal(message, status)
    )
    server.script["completions"].append(calling("book"))
    await ask(wire, "Book")
    await add_output(wire, "call_1", "Booked")
    await add(wire, "system", "She is a regular")
    await ask(wire, "Thanks")
    before = len(server.asked["completions"])
    await ask(wire, "Bye")
    (last,) = server.asked["completions"][before:]
    assert roles(last)[:5] == ["system", "user", "assistant", "tool", "assistant"]
    assert contents(last)[5] == "(System message: She is a regular)\nThanks"


async def test_a_template_without_a_system_role_is_found_out_at_start(site, server, voice):
    server.rules["completions"] = lambda b: refusal("No") if "system" in roles(b) else None
    await ask(await site.open(await site.serving(await voice()), instructions="Help"), "Hi")
    assert list(map(contents, server.asked["completions"])) == [["Help\n\nHi"]]


@pytest.mark.parametrize(("status", "message"), [(400, KNOWN), (500, KNOWN), (400, UNKNOWN)])
async def test_a_full_context_loses_old_turns_but_not_what_must_be_remembered(
    server, wire, status, message
):
    server.rules["completions"] = limited(1000, message, status)
    server.script["completions"].append(calling("book"))
    await ask(wire, "Book")
    await add(wire, "system", "She is allergic to nuts")
    for turn in range(30):
        await ask(wire, f"Question {turn:02}. " * 5)
    last = server.asked["completions"][-1]
    text = " ".join(contents(last))
    assert all(words in text for words in ("nuts", "still running", "Question 28", "Question 29"))
    assert "Question 00" not in text
    # A cut leaves room for several turns, and later requests start from that cut.
    assert len(server.asked["completions"]) < 31 + 20


@pytest.mark.parametrize("message", [KNOWN, UNKNOWN])
@pytest.mark.parametrize("role", ["user", "tool"])
async def test_one_huge_item_does_not_cost_the_rest(server, wire, message, role):
    server.rules["completions"] = limited(1000, message)
    server.script["completions"].append(calling("book"))
    await ask(wire, "I am Ann")
    await (
        add(wire, role, "x" * 5000) if role == "user" else add_output(wire, "call_1", "x" * 5000)
    )
    await wire.send("response.create")
    code = (await failure(wire))["code"]
    assert code == ("context_length_exceeded" if message == KNOWN else "upstream_error")
    await ask(wire, "Who am I?")
    assert "I am Ann" in contents(server.asked["completions"][-1])


@pytest.mark.parametrize(
    ("status", "moves"), [(400, False), (400, True), (403, False), (500, False)]
)
async def test_a_turn_that_is_refused_for_its_words_is_left_out(site, server, voice, status, moves):
    server.rules["completions"] = lambda b: refusal("No", status) if "rude" in str(b) else None
    worker = await site.worker(await voice(retries="0"))
    wire = await site.open((await site.gateway()).url)
    await ask(wire, "I am Ann")
    await wire.say("Something rude")
    await failure(wire)
    if moves:
        await site.worker(await voice())
        await force_takeover(site, worker, wire)
    await ask(wire, "Who am I?")
    assert contents(server.asked["completions"][-1])[1:] == ["I am Ann", "Fine.", "Who am I?"]


async def test_truncation_can_be_disabled_or_given_a_ratio(server, wire):
    for turn in range(10):
        await ask(wire, f"Question {turn}")
    server.rules["completions"] = limited(150, KNOWN)
    await wire.update(truncation="disabled")
    await wire.say("Question a")
    assert (await failure(wire))["code"] == "context_length_exceeded"
    await wire.update(truncation={"type": "retention_ratio", "retention_ratio": 0.8})
    await wire.send("response.create")
    await done(wire)
    assert contents(server.asked["completions"][-1])[1] == "Question 3"


async def test_a_server_that_refuses_max_tokens_gets_max_completion_tokens(site, server, voice):
    message = "Unsupported parameter: 'max_tokens' is not supported with this model."
    server.rules["completions"] = lambda body: refusal(message) if "max_tokens" in body else None
    await ask(await site.open(await site.serving(await voice(max_tokens="77"))), "Hi")
    assert [body["max_completion_tokens"] for body in server.asked["completions"]] == [77]


@pytest.mark.parametrize("message", ["reasoning_effort is not supported", "No"])
async def test_a_refused_setting_is_dropped_for_that_session_with_one_warning(
    site, server, voice, message
):
    server.rules["completions"] = lambda b: (
        refusal(message) if b.get("reasoning_effort") == "xhigh" else None
    )
    url = await site.serving(await voice())
    with capture_logs() as logs:
        for effort in ("xhigh", "low"):
            wire = await site.ga(url)
            await wire.update(reasoning={"effort": effort})
            await ask(wire, "One")
            await ask(wire, "Two")
    efforts = [body.get("reasoning_effort") for body in server.asked["completions"]]
    assert efforts == ["xhigh", None, None, "low", "low"]
    assert ignored(logs) == ["reasoning_effort"]


@pytest.mark.parametrize(
    ("truncation", "name"),
    [
        ("sometimes", "truncation"),
        (
            {
                "type": "retention_ratio",
                "retention_ratio": 1,
                "token_limits": {"post_instructions": 9},
            },
            "truncation.token_limits",
        ),
    ],
)
async def test_a_setting_that_cannot_be_applied_gives_one_warning(wire, truncation, name):
    with capture_logs() as logs:
        await wire.update(truncation=truncation)
        await ask(wire, "One")
        await ask(wire, "Two")
    assert ignored(logs) == [name]


@pytest.mark.parametrize(
    "thought", [[delta(reasoning_content="Hm")], [delta(content="<think>Hm")], []]
)
async def test_a_limit_that_is_spent_on_reasoning_gives_an_error_that_says_so(
    server, wire, thought
):
    server.script["completions"].append([*thought, delta("length")])
    await wire.say("Hi")
    error = await failure(wire)
    assert error["code"] == "reasoning_limit_exceeded"
    assert "all its 200 tokens" in error["message"]


def _item(number, kind):
    fields = {"id": str(number), "role": kind, "modality": "text", "text": f"<{number}>"}
    if kind.startswith("call"):
        fields |= {"role": "assistant", "text": "", "call": FunctionCall("book", "{}", kind[-1])}
    elif kind.startswith("output"):
        fields |= {"role": "tool", "call_id": kind[-1]}
    elif kind in ("silent", "failed", "idle"):
        status = "incomplete" if kind == "failed" else "completed"
        fields |= {"role": "user", "modality": "audio", "text": "", "status": status}
    return Item(**fields, is_idle=kind == "idle")


KINDS = "user assistant system silent failed idle call_a call_b output_a output_b"
HISTORIES = st.lists(st.sampled_from(KINDS.split()), max_size=12).map(
    lambda kinds: [_item(number, kind) for number, kind in enumerate(kinds)]
)


@given(HISTORIES, st.sampled_from(FORMS))
def test_any_conversation_becomes_valid_messages_with_all_its_text(history, form):
    messages = to_messages("Help", history, form)
    said = [message for message in messages if message["role"] != "system"]
    assert (said[0]["role"], said[-1]["role"] != "assistant") == ("user", True)
    assert all(a["role"] != b["role"] or a["role"] == "tool" for a, b in pairwise(messages))
    assert alternates(messages) or not form.is_strict
    assert all(item.text in str(messages) for item in history)
    for index, message in enumerate(messages):
        ids = [call["id"] for call in message.get("tool_calls", ())]
        assert [result["tool_call_id"] for result in messages[index + 1 :][: len(ids)]] == ids
    assert str(messages).count("book") == sum(item.call is not None for item in history)


@given(HISTORIES.filter(bool))
def test_leaving_out_ends_with_only_the_last_item(history):
    last = history[-1]
    for _ in range(30):
        history = without(history, to_leave_out(history, 0.5))
    assert [item for item in history if not item.call or item is last] == [last]
    assert len(history) <= 2
