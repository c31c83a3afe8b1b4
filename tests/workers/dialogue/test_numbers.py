"""With `semantic_vad`, the groups of a long number get one answer, even if each sounds complete."""

import pytest

from tests.support.adapters import Listener
from tests.support.moves import force_takeover
from tests.support.sound import quiet, short_word
from tests.support.waiting import lease_where, until
from workers.dialogue.turns.numbers import ends_inside_number

COMPLETED = "conversation.item.input_audio_transcription.completed"


async def begin(site, listener, **detection):
    worker = await site.worker(listener)
    wire = await site.ga((await site.gateway()).url)
    input = {"turn_detection": {"type": "semantic_vad", **detection}, "transcription": {}}
    await wire.update(audio={"input": input})
    return worker, wire


async def say(wire, listener, words):
    listener.hear(words, None)
    await wire.stream(short_word(0.7))
    await wire.until(COMPLETED)
    await wire.stream(quiet(0.5))
    await wire.settle()


@pytest.mark.parametrize(("moves", "interrupts"), [(False, True), (True, True), (False, False)])
async def test_a_phone_number_with_gaps_gets_one_answer(site, moves, interrupts):
    worker, wire = await begin(site, listener := Listener(), interrupt_response=interrupts)
    await say(wire, listener, "It is 415.")
    if moves:
        await site.worker(listener := Listener())
        await force_takeover(site, worker, wire)
        await lease_where(site.store, wire.session_id, term=2)
    await say(wire, listener, "Five five five")
    assert "response.created" not in wire.types
    await say(wire, listener, "0132.")
    (context,) = await until(lambda: listener.told["respond"])
    assert [item.text for item in context.history] == ["It is 415.", "Five five five", "0132."]


async def test_a_short_number_is_answered_when_no_more_digits_come(site):
    _, wire = await begin(site, listener := Listener())
    await say(wire, listener, "Room 415")
    assert "response.created" not in wire.types
    await wire.stream(quiet(1))
    await wire.until("response.created")


async def test_a_short_number_is_answered_even_if_the_audio_stops(site, monkeypatch):
    monkeypatch.setattr("workers.dialogue.turns.turn_taking._NUMBER_TIMEOUT", 0.1)
    _, wire = await begin(site, listener := Listener())
    listener.hear("Room 415", None)
    await wire.stream(short_word(0.7))
    await wire.until("response.created")


async def test_high_eagerness_does_not_wait_for_more_digits(site):
    _, wire = await begin(site, listener := Listener(), eagerness="high")
    await say(wire, listener, "415")
    assert "response.created" in wire.types


def test_only_a_group_of_digits_at_the_end_counts():
    assert all(map(ends_inside_number, ["4, 1, 5...", "Call (415)", "415-555", "oh one three two"]))
    others = ["A table for 4.", "At 7:30", "415 Mill Lane", "415-555-0132", "someone", ""]
    assert not any(map(ends_inside_number, others))
