"""Only real speech interrupts an answer. The test chooses what each sound's transcript is."""

from types import SimpleNamespace

import pytest

from stayline import Audio, FunctionCall, StaylineError
from tests.support.adapters import FORMAT, Listener, Puppet
from tests.support.moves import force_takeover
from tests.support.sound import quiet, sentence, short_word
from tests.support.waiting import until
from tests.support.wire import DELTA
from workers.dialogue.turns.backchannels import is_backchannel

STARTED, STOPPED = "input_audio_buffer.speech_started", "input_audio_buffer.speech_stopped"
IDLE = "input_audio_buffer.timeout_triggered"
WORDS = [f"word{number} " for number in range(30)]


@pytest.fixture
def answering(site):
    async def begin(adapter, *, generated=False, seconds=30, **detection):
        """Start an answer with one word in each second. It is still running unless `generated`."""
        worker = await site.worker(adapter)
        wire = await site.ga((await site.gateway()).url)
        input = {"turn_detection": {"type": "server_vad", **detection}, "transcription": {}}
        await wire.update(audio={"input": input})
        await wire.say("Tell me a story")
        adapter.play(*(Audio(quiet(1), FORMAT, word) for word in WORDS[:seconds]))
        for _ in range(seconds):
            await wire.until(DELTA)
        if generated:
            adapter.play(None)
            await wire.until("response.done")
        wire.seen.clear()
        return SimpleNamespace(wire=wire, worker=worker)

    return begin


def conversation(adapter):
    return adapter.told["open"][-1].session.conversation


async def judged(wire, listener):
    """Wait until the one sound so far has been transcribed and dropped."""
    await until(lambda: listener.told["transcribe"] and listener.words.empty())
    await wire.settle()


@pytest.mark.parametrize("generated", [False, True], ids=["running", "still playing"])
@pytest.mark.parametrize("heard", ["Mm-hm.", "", " [cough]", StaylineError("upstream_error", "No")])
async def test_a_backchannel_or_a_noise_leaves_the_answer_alone(answering, generated, heard):
    wire = (await answering(listener := Listener(), generated=generated)).wire
    listener.hear(*([heard] if isinstance(heard, Exception) else [heard, None]))
    await wire.stream(quiet(3) + short_word())
    await judged(wire, listener)
    assert wire.types == ["session.updated"]
    assert len(listener.told["respond"]) == 1
    assert not any(
        item.modality == "audio" for item in conversation(listener) if item.role == "user"
    )


async def test_one_short_word_interrupts_when_its_transcript_comes(answering):
    wire = (await answering(listener := Listener())).wire
    await wire.stream(quiet(3) + short_word())
    await until(lambda: listener.told["transcribe"])
    listener.hear("Stop!", None)
    await wire.until("response.created")
    (started,), (stopped,), (done,) = map(wire.all, (STARTED, STOPPED, "response.done"))
    assert wire.types.index(STARTED) < wire.types.index("response.done") < wire.types.index(STOPPED)
    assert 2600 <= started["audio_start_ms"] < 3100 < stopped["audio_end_ms"]
    assert done["response"]["status_details"]["reason"] == "turn_detected"
    await until(lambda: len(listener.told["respond"]) == 2)
    turn = listener.told["respond"][1].history[-1]
    assert (turn.id, turn.text) == (started["item_id"], "Stop!")


@pytest.mark.parametrize("adapter", [Listener, Puppet])
async def test_a_sentence_interrupts_before_it_ends(answering, adapter):
    wire = (await answering(adapter())).wire
    await wire.stream(sentence()[: FORMAT.byte_count(1.5)])
    assert (await wire.until("response.done"))["response"]["status"] == "cancelled"
    assert wire.all(STARTED)[0]["audio_start_ms"] < 250


async def test_without_transcripts_a_word_interrupts_but_a_shorter_sound_does_not(answering):
    wire = (await answering(Puppet())).wire
    await wire.stream(quiet(1) + short_word(0)[: FORMAT.byte_count(0.12)] + quiet(1))
    await wire.settle()
    assert wire.types == ["session.updated"]
    await wire.stream(short_word())
    assert (await wire.until("response.done"))["response"]["status"] == "cancelled"
    await wire.until("response.created")


async def test_a_word_is_answered_even_if_a_tool_call_comes_before_its_transcript(answering):
    wire = (await answering(listener := Listener())).wire
    await wire.stream(quiet(1) + short_word())
    await until(lambda: listener.told["transcribe"])
    listener.play(FunctionCall("book"))
    await wire.until("response.function_call_arguments.done")
    listener.hear("No, stop!", None)
    await until(lambda: len(listener.told["respond"]) == 2)
    second = listener.told["respond"][1]
    assert (second.resumes, "No, stop!" in [item.text for item in second.history]) == (None, True)


async def test_speech_events_keep_their_order_if_an_overlap_outlasts_the_answer(answering):
    wire = (await answering(listener := Listener())).wire
    await wire.stream(quiet(1) + short_word())
    await until(lambda: listener.told["transcribe"])
    await wire.send("response.cancel")
    await wire.stream(sentence(silence=0)[: FORMAT.byte_count(1)])
    listener.hear("Wait", None)
    await wire.settle()
    assert [type for type in wire.types if type in (STARTED, STOPPED)] == [
        STARTED,
        STOPPED,
        STARTED,
    ]


async def test_a_short_word_and_the_sentence_after_it_are_both_heard(answering):
    wire = (await answering(listener := Listener())).wire
    await wire.stream(short_word() + sentence())
    await wire.until(STOPPED)
    await wire.until(STOPPED)
    listener.hear("No,", None, "I meant Friday.", None)
    await until(lambda: len(listener.told["respond"]) == 2)
    assert [i.text for i in listener.told["respond"][1].history[-2:]] == ["No,", "I meant Friday."]


@pytest.mark.parametrize("how", ["played", "truncated", "cleared"])
async def test_yes_is_a_turn_once_the_answer_is_no_longer_playing(answering, how):
    wire = (await answering(listener := Listener(), generated=True, seconds=5)).wire
    if how == "played":
        await wire.stream(quiet(4.2))
    elif how == "truncated":
        item_id = conversation(listener)[-1].id
        await wire.send("conversation.item.truncate", item_id=item_id, audio_end_ms=500)
    else:
        await wire.send("output_audio_buffer.clear")
    listener.hear("Yes.", None)
    await wire.stream(short_word())
    await until(lambda: len(listener.told["respond"]) == 2)
    context = listener.told["respond"][1]
    assert (context.history[-1].text, context.resumes) == ("Yes.", None)


async def test_an_answer_has_finished_playing_even_if_the_client_muted_its_input(
    answering, monkeypatch
):
    wire = (await answering(Puppet(), generated=True)).wire
    later = SimpleNamespace(time=lambda: float("inf"))
    monkeypatch.setattr("workers.dialogue.playback_clock.time", later)
    await wire.stream(short_word())
    await wire.until(STOPPED)


@pytest.mark.parametrize("reported_ms", [None, 2000])
@pytest.mark.parametrize("heard", ["", "Yeah, okay."])
async def test_a_long_sound_without_real_words_resumes_the_answer(answering, heard, reported_ms):
    wire = (await answering(listener := Listener(), generated=True)).wire
    answer = conversation(listener)[-1]
    await wire.stream(quiet(10) + sentence())
    await wire.until(STOPPED)
    if reported_ms:
        await wire.send("conversation.item.truncate", item_id=answer.id, audio_end_ms=reported_ms)
        await wire.settle()
    listener.hear(heard, None)
    await until(lambda: len(listener.told["respond"]) == 2)
    context = listener.told["respond"][1]
    assert (context.resumes.id, context.resumes.text) == (answer.id, "".join(WORDS))
    assert context.history[-1].id == answer.id
    assert len(context.history[-1].text.split()) in ((2,) if reported_ms else (11, 12))


async def test_a_noise_while_the_model_thinks_does_not_lose_the_question(answering):
    wire = (await answering(listener := Listener(), seconds=0)).wire
    await until(lambda: listener.told["respond"])
    listener.hear(None)
    await wire.stream(short_word())
    await until(lambda: len(listener.told["respond"]) == 2)
    context = listener.told["respond"][1]
    assert ([item.text for item in context.history], context.resumes) == (
        ["Tell me a story", ""],
        None,
    )


async def test_a_noise_after_an_answer_gets_no_response(answering):
    wire = (await answering(listener := Listener(), generated=True, seconds=1)).wire
    listener.hear(None)
    await wire.stream(quiet(2) + short_word())
    await wire.until("conversation.item.input_audio_transcription.completed")
    await wire.settle()
    assert "response.created" not in wire.types


@pytest.mark.parametrize("sent", [0.3, 1.35], ids=["while it is spoken", "before its transcript"])
async def test_a_short_interruption_survives_a_takeover(site, answering, sent):
    call = await answering(old := Listener(continues_responses=True))
    wire, audio = call.wire, short_word()
    await wire.stream(audio[: FORMAT.byte_count(sent)])
    await until(lambda: sum(frame.seconds for frame in old.told["input"][1:]) > sent - 0.01)
    await wire.settle()
    await force_takeover(site, call.worker, wire)
    await site.worker(new := Listener(continues_responses=True))
    new.hear("Wait!", None)
    await wire.stream(audio[FORMAT.byte_count(sent) :])
    await wire.until("response.created")
    assert (len(wire.all(STARTED)), len(wire.all(STOPPED))) == (1, 1)
    await until(lambda: new.told["respond"][-1].history[-1].text == "Wait!")


async def test_the_idle_timeout_counts_from_the_end_of_playback_across_a_takeover(site, answering):
    call = await answering(Listener(), generated=True, seconds=4, idle_timeout_ms=5000)
    await (wire := call.wire).stream(quiet(8.5))
    await wire.settle()
    assert IDLE not in wire.types
    await force_takeover(site, call.worker, wire)
    await site.worker(new := Listener())
    await wire.stream(quiet(1))
    idle = await wire.until(IDLE)
    assert 3500 <= idle["audio_start_ms"] <= 4000
    assert 5000 <= idle["audio_end_ms"] - idle["audio_start_ms"] <= 5030
    assert (await wire.until("input_audio_buffer.committed"))["item_id"] == idle["item_id"]
    (context,) = await until(lambda: new.told["respond"])
    assert (context.history[-1].is_idle, new.told["transcribe"]) == (True, [])


async def test_the_idle_timeout_waits_for_a_tool_and_can_be_turned_off(answering):
    wire = (await answering(puppet := Puppet(), seconds=0, idle_timeout_ms=1000)).wire
    puppet.play(FunctionCall("book"), FunctionCall("clock", call_id="done"), None)
    await wire.until("response.done")
    output = {"type": "function_call_output", "call_id": "done", "output": "12:00"}
    await wire.send("conversation.item.create", item=output)
    await wire.stream(quiet(3))
    off = {"type": "server_vad", "idle_timeout_ms": None}
    await wire.update(audio={"input": {"turn_detection": off}})
    await wire.say("Hello", respond=False)
    await wire.stream(quiet(3))
    await wire.settle()
    assert IDLE not in wire.types


@pytest.mark.parametrize(
    "text", ["Mm-hmm.", "Uh-huh, yeah", "Hmm...", "OK.", "(laughs)", "♪", "嗯"]
)
def test_a_backchannel_is_recognised(text):
    assert is_backchannel(text)


@pytest.mark.parametrize("text", ["No.", "Uh-uh", "Huh?", "Wait", "Yes, but why", "Mom", "2", "不"])
def test_a_real_word_is_not_a_backchannel(text):
    assert not is_backchannel(text)
