"""The runtime finds the caller's turns in recorded human speech."""

import asyncio
import threading

import numpy as np
import pytest

from broker.schema import messages
from stayline import AudioFormat
from tests.support.adapters import Puppet
from tests.support.sound import as_pcm16, quiet, sentence
from tests.support.waiting import lease_where, until
from workers.adapters.echo import Echo
from workers.audio.silero import Silero
from workers.audio.vad import WINDOW_MS

STARTED, STOPPED = "input_audio_buffer.speech_started", "input_audio_buffer.speech_stopped"


@pytest.fixture(params=["light", "silero"])
def call(site, request):
    async def begin(adapter, format=None, **detection):
        await site.worker(adapter, vad=request.param)
        wire = await site.ga((await site.gateway()).url)
        input = {"turn_detection": {"type": "server_vad", **detection}, "format": format}
        await wire.update(audio={"input": input})
        return wire

    return begin


@pytest.mark.parametrize("frame", [2, 960, 10**7], ids=["ragged", "20 ms", "at once"])
async def test_two_sentences_are_two_turns_at_any_frame_size(call, frame):
    wire = await call(puppet := Puppet(), create_response=False)
    audio = quiet(2) + sentence(silence=2) + sentence()
    await wire.stream(audio[:2000], frame)
    await wire.stream(audio[2000:], frame if frame > 2 else 1234)
    await wire.settle()
    assert [type.rpartition(".")[2] for type in wire.types if type.startswith("input")] == [
        *("speech_started", "speech_stopped", "committed") * 2
    ]
    turns = list(zip(wire.all(STARTED), wire.all(STOPPED), strict=True))
    items = puppet.told["open"][0].session.conversation
    # The speech lasts from 0.25 to 2.85 s of the recording.
    for begins, (started, stopped), item in zip((2000, 6990), turns, items, strict=True):
        start, end = started["audio_start_ms"], stopped["audio_end_ms"]
        assert -500 <= start - begins <= 100
        assert 3200 <= end - begins <= 3800
        assert started["item_id"] == stopped["item_id"] == item.id
        assert item.audio.data in audio[start * 48 - 48 : end * 48 + 48]
    assert not puppet.told["respond"]


async def test_calls_that_are_scored_in_one_batch_find_the_turns_of_a_lone_call(site, monkeypatch):
    def score(self, states, windows):
        batches.append(len(windows))
        return really_score(self, states, windows)

    async def turns_of(wire, lead_in):
        await wire.stream(quiet(lead_in) + sentence(), 960)
        await wire.settle()
        return [wire.all(STARTED)[0]["audio_start_ms"], wire.all(STOPPED)[0]["audio_end_ms"]]

    batches, really_score, lead_ins = [], Silero.score, (0.2, 0.7, 1.3)
    monkeypatch.setattr(Silero, "score", score)
    await site.worker(Puppet())
    url = (await site.gateway()).url
    wires = [await site.ga(url) for _ in 2 * lead_ins]
    alone = [await turns_of(wire, lead_in) for wire, lead_in in zip(wires, lead_ins, strict=False)]
    assert max(batches) == 1
    assert await asyncio.gather(*map(turns_of, wires[len(lead_ins) :], lead_ins)) == alone
    assert max(batches) > 1


async def test_a_failure_of_the_detector_ends_the_session_and_the_next_one_works(site, monkeypatch):
    def fail(self, states, windows):
        raise MemoryError

    await site.worker(Puppet())
    url = (await site.gateway()).url
    wire = await site.ga(url)
    await wire.settle()
    with monkeypatch.context() as patched:
        patched.setattr(Silero, "score", fail)
        await wire.append(quiet(0.1))
        await lease_where(site.store, wire.session_id, reason="internal_error")
    wire = await site.ga(url)
    await wire.stream(sentence(), 960)
    await wire.until(STOPPED)


@pytest.mark.parametrize("frame", [160, 3200, 8000], ids=["20 ms", "400 ms", "1 s"])
async def test_a_burst_of_audio_is_not_scored_all_at_once(site, monkeypatch, frame):
    def score(self, states, windows):
        if threading.current_thread() is threading.main_thread():
            if not in_this_iteration:
                asyncio.get_running_loop().call_soon(in_this_iteration.clear)
            in_this_iteration.extend(windows)
            counts.append(len(in_this_iteration))
        return really_score(self, states, windows)

    in_this_iteration, counts, really_score = [], [0], Silero.score
    monkeypatch.setattr(Silero, "score", score)
    await site.worker(Puppet())
    wire = await site.ga((await site.gateway()).url)
    await wire.update(audio={"input": {"format": {"type": "audio/pcmu"}}})
    await wire.stream(b"\xff" * 8000 * 20, frame)
    await wire.settle()
    assert max(counts) * WINDOW_MS < 2000


async def test_a_turn_is_detected_in_telephone_audio(call):
    wire = await call(puppet := Puppet(), {"type": "audio/pcmu"})
    await wire.stream(sentence(AudioFormat("g711_ulaw", 8000)), 160)
    (context,) = await until(lambda: puppet.told["respond"])
    assert context.history[0].audio.seconds > 2.6


async def test_a_longer_silence_setting_joins_two_sentences(call):
    wire = await call(Puppet(), silence_duration_ms=2500)
    await wire.stream(sentence() + sentence(silence=3), 4800)
    await wire.settle()
    assert len(wire.all(STOPPED)) == 1


async def test_background_noise_starts_no_turn_and_does_not_fill_the_buffer(site, call):
    wire = await call(Puppet())
    hiss = as_pcm16(np.random.default_rng(0).normal(0, 0.002, 24_000 * 10))
    for _ in range(32):
        await wire.append(hiss)
    await wire.settle()
    assert STARTED not in wire.types
    assert sum(map(len, (await site.store.checkpoint(wire.session_id)).values())) < 4 * len(hiss)


async def test_without_interruption_a_turn_waits_for_the_running_answer(call):
    wire = await call(puppet := Puppet(), interrupt_response=False)
    await wire.send("response.create")
    await wire.stream(sentence())
    await wire.until("input_audio_buffer.committed")
    await wire.settle()
    puppet.play("all of it", None)
    assert (await wire.until("response.done"))["response"]["status"] == "completed"
    await wire.until("response.created")


async def test_a_takeover_in_mid_sentence_leaves_one_whole_turn(site, call):
    wire, audio = await call(puppet := Puppet()), sentence()
    await wire.stream(audio[:72_000])
    started = await wire.until(STARTED)
    await until(lambda: len(puppet.told["input"]) == 75)
    lease = await site.store.lease(wire.session_id)
    await site.store.call(messages.LetGo(session=lease.id, fence=lease.fence("term")))
    await lease_where(site.store, lease.id, term=2)
    await wire.stream(audio[72_000:])
    await wire.until("response.created")
    (context,) = await until(lambda: puppet.told["respond"])
    (item,) = context.history
    assert (len(wire.all(STARTED)), item.id) == (1, started["item_id"])
    assert item.audio.data in audio
    assert item.audio.seconds > 2.6


async def test_a_model_that_handles_overlap_gets_no_turns(call):
    wire = await call(Echo())
    await wire.stream(audio := sentence(), 4800)
    while len(wire.audio) < len(audio):
        await wire.next()
    assert (wire.audio, STARTED in wire.types) == (audio, False)
