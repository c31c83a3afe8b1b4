"""What the next worker derives from a bot's snapshot. tests/peers/frameworks runs real bots."""

import pytest

from stayline import FunctionCall, Item, Progress, StaylineError
from workers import loader
from workers.adapters.frameworks.recovery import Saved, missed_items, open_calls


def item(id, role, text="", **fields):
    return Item(id=id, role=role, modality="text", text=text, **fields)


def call(id, from_adapter=True):
    return item(id, "assistant", call=FunctionCall("book", "{}", "0"), from_adapter=from_adapter)


def output(id):
    return item(id, "tool", "Booked", call_id="0", from_adapter=True)


@pytest.mark.parametrize(
    ("text", "sent", "rest"),
    [
        ("Hello there. How are you?", "Hello there.", "How are you?"),
        ("Hello, there", "", "Hello, there"),
        ("It's **two** o'clock, I think", "Its two o", "I think"),
        ("你好。今天下雨。", "你好", "今天下雨。"),
        ("İzmir is near. Go on", "İzmir is", "near. Go on"),
        ("All of it.", "All of it", ""),
        ("An older answer", "Something else", ""),
    ],
)
def test_only_the_words_that_were_not_sent_remain_to_be_said(text, sent, rest):
    data = Saved(text=text, has_response=True).encode()
    assert Saved.decode(data, Progress(transcript=sent)).text == rest


@pytest.mark.parametrize(("has_response", "rest"), [(True, ""), (False, "Hello")])
def test_an_answer_whose_response_has_ended_is_not_said_again(has_response, rest):
    assert Saved.decode(Saved(text="Hello", has_response=has_response).encode(), None).text == rest


def test_missed_calls_are_paired_with_their_outputs_even_if_the_model_reuses_an_id():
    conversation = [
        *(item("known", "user", "Hi"), call("a"), item("filler", "assistant", "Wait"), output("A")),
        *(item("noise", "user"), call("client's", from_adapter=False), call("b"), output("B")),
    ]
    missed = missed_items(conversation, ["known"])
    assert [each.id for each in missed] == ["a", "A", "filler", "b", "B"]
    assert (open_calls(conversation), open_calls([*conversation, call("c")])) == ([], ["0"])


@pytest.mark.parametrize(("adapter", "option"), [("pipecat", "bot"), ("livekit", "agent")])
def test_a_missing_extra_is_named(adapter, option, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(StaylineError, match=f"its extra `{adapter}`"):
        loader.build(adapter, {option: "mine.py"})
