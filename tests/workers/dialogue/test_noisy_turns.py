"""In background noise a turn ends on time, and the noise itself is not answered.

The caller is a recording. The babble is six copies of that recording, at different pitches.
"""

import numpy as np
import pytest

from bench.turns import sounds
from bench.turns.corpus import FORMATS, CallBuilder, Noise
from tests.support.adapters import Puppet
from tests.support.moves import force_takeover
from tests.support.sound import sentence, short_word
from tests.support.waiting import lease_where

STARTED, STOPPED = "input_audio_buffer.speech_started", "input_audio_buffer.speech_stopped"
PCM, MU_LAW = FORMATS


def two_turns(below, talkers, format=PCM, second_gain=0):
    # The speech lasts from 0.25 to 2.85 s of the recording.
    speech = np.frombuffer(sentence(), "<i2")[6000:68_400].astype(float)
    speech /= speech.std()
    builder, random = CallBuilder(level=-24), np.random.default_rng(0)
    builder.add("turn", [("words", speech)], before=3, after=4)
    builder.add("turn", [("words", speech)], before=0, after=4, gain=second_gain)
    if talkers:
        background = sounds.babble([speech], talkers, builder.length, random)
    else:
        background = sounds.pink_noise(builder.length, random)
    return builder.finish(Noise("", below, talkers), background, format)


async def begin(site, format=PCM):
    worker = await site.worker(Puppet())
    wire = await site.ga((await site.gateway()).url)
    if format == MU_LAW:
        await wire.update(audio={"input": {"format": {"type": "audio/pcmu"}}})
    return worker, wire


async def play(wire, audio):
    await wire.stream(audio.data, audio.format.byte_count(0.1))
    await wire.settle()


def check_turns(wire, labelled):
    """Check that the detected turns are the caller's, and that they end after 0.5 s of silence."""
    turns = list(zip(wire.all(STARTED), wire.all(STOPPED), strict=True))
    assert len(turns) == len(labelled.scenes) == len(wire.all("response.created"))
    for (started, stopped), scene in zip(turns, labelled.scenes, strict=True):
        (phrase,) = scene.phrases
        assert -0.6 < started["audio_start_ms"] / 1000 - phrase.start <= 0.05
        assert 0 < stopped["audio_end_ms"] / 1000 - phrase.end < 1


@pytest.mark.parametrize("format", FORMATS, ids=["pcm", "mu-law"])
@pytest.mark.parametrize("below", [10, 18, 25])
@pytest.mark.parametrize("talkers", [0, 6], ids=["pink", "babble"])
async def test_only_the_callers_turns_are_answered_and_they_end_on_time(
    site, talkers, below, format
):
    _, wire = await begin(site, format)
    await play(wire, (labelled := two_turns(below, talkers, format)).audio)
    check_turns(wire, labelled)


@pytest.mark.parametrize("moment", [2, 4.5, 5.9, 6.6, 8.5])
async def test_babble_is_still_ignored_after_a_takeover(site, moment):
    worker, wire = await begin(site)
    labelled = two_turns(15, talkers=6)
    await play(wire, labelled.between(0, moment))
    await site.worker(Puppet())
    await force_takeover(site, worker, wire)
    await lease_where(site.store, wire.session_id, term=2)
    await play(wire, labelled.between(moment, labelled.audio.seconds))
    check_turns(wire, labelled)


async def test_a_word_at_the_very_start_of_the_audio_is_not_taken_for_babble(site):
    _, wire = await begin(site)
    await wire.stream(short_word())
    await wire.until("response.created")
    assert [event["audio_start_ms"] for event in wire.all(STARTED)] == [0]


async def test_one_distant_talker_does_not_keep_a_turn_open(site):
    _, wire = await begin(site)
    await play(wire, (labelled := two_turns(25, talkers=1)).audio)
    # Until the caller has spoken, nothing shows that the talker is someone else.
    (phrase,) = labelled.scenes[1].phrases
    assert 0 < wire.all(STOPPED)[-1]["audio_end_ms"] / 1000 - phrase.end < 1


async def test_a_caller_who_gets_much_softer_is_still_heard(site):
    _, wire = await begin(site)
    speech = np.frombuffer(sentence(), "<i2")[6000:68_400].astype(float)
    builder = CallBuilder(level=-16)
    for gain in (0, -20, -20, -20):
        builder.add("turn", [("words", speech / speech.std())], before=0.3, after=0.9, gain=gain)
    hiss = sounds.pink_noise(builder.length, np.random.default_rng(0))
    await play(wire, (labelled := builder.finish(Noise("", 50), hiss, PCM)).audio)
    check_turns(wire, labelled)


@pytest.mark.parametrize(
    ("below", "second_gain"), [(50, -25), (3, 0)], ids=["a much softer caller", "very loud noise"]
)
async def test_speech_that_is_not_loud_is_heard_if_nobody_else_talks(site, below, second_gain):
    _, wire = await begin(site)
    await play(wire, (labelled := two_turns(below, 0, second_gain=second_gain)).audio)
    check_turns(wire, labelled)
