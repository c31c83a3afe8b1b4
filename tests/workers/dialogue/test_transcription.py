"""Each turn is transcribed from its commit, whether or not a response follows."""

import pytest
from openai import AsyncOpenAI

from stayline import StaylineError
from tests.support.adapters import Listener, Puppet
from tests.support.moves import force_takeover
from tests.support.sound import noise, sentence
from tests.support.waiting import until

DELTA, COMPLETED, FAILED = (
    f"conversation.item.input_audio_transcription.{name}"
    for name in ("delta", "completed", "failed")
)


async def call(site, adapter, detection=None):
    worker = await site.worker(adapter)
    wire = await site.ga((await site.gateway()).url)
    input = {"turn_detection": detection, "transcription": {"language": "de", "prompt": "Namen"}}
    await wire.update(audio={"input": input})
    return worker, wire


async def commit(wire, audio):
    await wire.append(audio)
    await wire.send("input_audio_buffer.commit")
    return (await wire.until("input_audio_buffer.committed"))["item_id"]


async def test_a_transcript_streams_although_no_response_is_asked_for(site):
    detection = {"type": "server_vad", "create_response": False}
    _, wire = await call(site, listener := Listener(), detection)
    await wire.stream(sentence())
    listener.hear("Guten", "")
    assert (await wire.until(DELTA))["delta"] == "Guten"
    listener.hear(" Tag", None)
    done = await wire.until(COMPLETED)
    assert (done["transcript"], len(wire.all(DELTA))) == ("Guten Tag", 2)
    (context,) = listener.told["transcribe"]
    assert done["usage"]["seconds"] == round(context.audio.seconds, 3)
    assert context.session.settings.transcription.language == "de"
    assert not listener.told["respond"]


async def test_a_response_waits_for_the_transcripts_of_its_history(site):
    _, wire = await call(site, listener := Listener())
    for seed in range(2):
        await commit(wire, noise(4800, seed))
    await wire.send("response.create")
    await wire.until("response.created")
    listener.hear("one", None)
    await wire.until(COMPLETED)
    await wire.settle()
    assert not listener.told["respond"]
    listener.hear("two", None)
    (context,) = await until(lambda: listener.told["respond"])
    assert [item.text for item in context.history] == ["one", "two"]


@pytest.mark.parametrize(
    ("failure", "code"),
    [(StaylineError("upstream_error", "Too short"), "upstream_error"), (7, "engine_error")],
)
async def test_a_turn_that_cannot_be_transcribed_costs_only_that_turn(site, failure, code):
    _, wire = await call(site, listener := Listener())
    listener.hear(failure)
    item_id = await commit(wire, noise(2880))
    failed = await wire.until(FAILED)
    assert (failed["item_id"], failed["error"]["code"]) == (item_id, code)
    await wire.say("Hello")
    (context,) = await until(lambda: listener.told["respond"])
    assert [item.status for item in context.history] == ["incomplete", "completed"]
    assert len(listener.told["transcribe"]) == 1


async def test_a_transcript_goes_on_after_a_takeover_and_repeats_nothing(site):
    worker, wire = await call(site, old := Listener())
    old.hear("first", None, "Guten")
    await commit(wire, noise(4800, 1))
    await wire.until(COMPLETED)
    await commit(wire, audio := noise(4800, 2))
    await wire.until(DELTA)
    await force_takeover(site, worker, wire)
    await site.worker(new := Listener())
    new.hear("Gu", "ten Tag", None)
    assert (await wire.until(COMPLETED))["transcript"] == "Guten Tag"
    assert [event["delta"] for event in wire.all(DELTA)] == ["first", "Guten", " Tag"]
    assert [context.audio.data for context in new.told["transcribe"]] == [audio]


async def test_deleting_a_turn_stops_its_transcription(site):
    _, wire = await call(site, listener := Listener())
    first, second = await commit(wire, noise(4800)), await commit(wire, noise(4800))
    await wire.send("conversation.item.delete", item_id=first)
    await until(lambda: len(listener.told["transcribe"]) == 2)
    listener.hear("two", None)
    assert (await wire.until(COMPLETED))["item_id"] == second


async def test_a_close_waits_for_the_last_transcript(site):
    _, wire = await call(site, listener := Listener())
    await commit(wire, noise(4800))
    await wire.send("session.close")
    await wire.send("input_audio_buffer.clear")
    assert (await wire.error())["code"] == "session_closed"
    listener.hear("Bye", None)
    await wire.until(COMPLETED)
    await wire.until("session.closed")


@pytest.mark.parametrize("with_secret", [False, True])
async def test_a_transcription_session_transcribes_and_never_responds(site, with_secret):
    url = await site.serving(listener := Listener())
    if with_secret:
        client = AsyncOpenAI(base_url=url.replace("ws", "http", 1) + "/v1", api_key="unused")
        async with client:
            secret = await client.realtime.client_secrets.create(session={"type": "transcription"})
        assert secret.session.type == "transcription"
        wire = await site.ga(url, secret.value)
    else:
        wire = await site.ga(url, intent="transcription")
    assert wire.seen[0]["session"]["type"] == "transcription"
    listener.hear("Hello", None)
    await wire.stream(sentence())
    assert (await wire.until(COMPLETED))["transcript"] == "Hello"
    await wire.send("response.create")
    assert (await wire.error())["code"] == "unsupported_parameter"
    await wire.send("session.update", session={"type": "realtime"})
    assert (await wire.error())["code"] == "setting_locked"
    assert "response.created" not in wire.types


async def test_a_model_that_cannot_transcribe_refuses_a_transcription_session(site):
    refusal = await site.refusal(await site.serving(Puppet()), intent="transcription")
    assert (refusal.status, refusal.error["code"]) == (400, "unsupported_dialect")


async def test_a_transcription_session_outlasts_the_limit_on_items(site, monkeypatch):
    monkeypatch.setattr("workers.dialogue.conversation._MAX_ITEMS", 8)
    wire = await site.ga(await site.serving(listener := Listener()), intent="transcription")
    for number in range(12):
        listener.hear(str(number), None)
        await wire.append(bytes(960))
        await wire.send("input_audio_buffer.commit")
        assert (await wire.until(COMPLETED))["transcript"] == str(number)


async def test_speech_that_is_dropped_before_its_transcript_is_reported(site, monkeypatch):
    monkeypatch.setattr("workers.dialogue.conversation._MAX_SPEECH_SECONDS", 0.05)
    wire = await site.ga(await site.serving(Listener()), intent="transcription")
    for _ in range(3):
        await wire.append(bytes(960))
        await wire.send("input_audio_buffer.commit")
    failed = await wire.until("conversation.item.input_audio_transcription.failed")
    assert failed["item_id"] == wire.all("input_audio_buffer.committed")[0]["item_id"]
