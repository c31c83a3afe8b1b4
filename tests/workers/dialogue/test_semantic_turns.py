"""With `semantic_vad` and the real model, a caller can pause inside a turn.

The speech is synthetic, and comes from the benchmark's set for tuning.
"""

import msgspec
import numpy as np
import pytest

from bench.turns import sounds
from bench.turns.adapter import Labels
from bench.turns.corpus import FORMATS, NOISES, CallBuilder
from bench.turns.model_file import smart_turn_file
from bench.turns.texts import TUNING
from stayline import AudioFormat
from tests.support.adapters import Puppet
from tests.support.moves import drain
from workers.audio.end_of_turn import EndOfTurn
from workers.audio.smart_turn import SmartTurn

pytestmark = pytest.mark.download

STOPPED = "input_audio_buffer.speech_stopped"
PCM, MU_LAW = FORMATS
NUMBER = TUNING.numbers[0]


@pytest.fixture(scope="module")
def model():
    return SmartTurn(str(smart_turn_file()))


@pytest.fixture
def call(site, model):
    async def begin(type="semantic_vad", format=PCM, **detection):
        worker = await site.worker(Puppet(), end_of_turn=EndOfTurn(model))
        wire = await site.ga((await site.gateway()).url)
        input = {"turn_detection": {"type": type, "create_response": False, **detection}}
        if format == MU_LAW:
            input["format"] = {"type": "audio/pcmu"}
        await wire.update(audio={"input": input})
        return worker, wire

    return begin


def said(text, pause=0, format: AudioFormat = PCM):
    """Return a call with one turn, and the turn's phrases."""
    builder = CallBuilder(level=-26)
    phrases = [(part, sounds.spoken(TUNING.voices[0], part)) for part in text.split("|")]
    builder.add("turn", phrases, before=0.5, after=8.5, pause=pause)
    hiss = sounds.pink_noise(builder.length, np.random.default_rng(0))
    labelled = builder.finish(NOISES[0], hiss, format)
    return labelled, labelled.scenes[0].phrases


async def turn_ends(wire, audio):
    await wire.stream(audio.data, audio.format.byte_count(0.02))
    await wire.settle()
    return [event["audio_end_ms"] / 1000 for event in wire.all(STOPPED)]


@pytest.mark.parametrize("gap", [0.7, 1.2])
async def test_a_phone_number_with_gaps_is_one_turn(call, gap):
    _, wire = await call()
    labelled, phrases = said(NUMBER, gap)
    (end,) = await turn_ends(wire, labelled.audio)
    assert end > phrases[-1].end


@pytest.mark.parametrize("format", FORMATS, ids=["pcm", "mu-law"])
@pytest.mark.parametrize("gap", [0.7, 1.2])
@pytest.mark.parametrize("number", TUNING.numbers[:2])
async def test_a_phone_number_gets_one_answer_even_if_the_model_ends_a_turn_inside_it(
    site, model, tmp_path, number, gap, format
):
    await site.worker(Labels(), end_of_turn=EndOfTurn(model))
    labelled, phrases = said(number, gap, format)
    files = {"call": tmp_path / "call", "turns": tmp_path / "turns"}
    files["call"].write_bytes(msgspec.msgpack.encode(labelled))
    wire = await site.open(
        (await site.gateway()).url,
        metadata={name: str(path) for name, path in files.items()},
        input_audio_format=format.encoding,
        audio={"input": {"sample_rate_hz": format.sample_rate}},
        turn_detection={"type": "semantic_vad"},
    )
    await turn_ends(wire, labelled.audio)
    (answer,) = files["turns"].read_text().splitlines()
    assert float(answer.split()[1]) > phrases[-1].end


async def test_the_same_number_is_three_turns_with_server_vad(call):
    _, wire = await call("server_vad")
    assert len(await turn_ends(wire, said(NUMBER, 0.7)[0].audio)) == 3


async def test_most_finished_sentences_end_sooner_than_with_a_fixed_silence(call):
    _, wire = await call()
    waits, elapsed = [], 0
    for labelled, (phrase,) in map(said, TUNING.whole):
        waits.append((await turn_ends(wire, labelled.audio))[-1] - elapsed - phrase.end)
        elapsed += labelled.audio.seconds
    assert min(waits) > 0
    assert np.median(waits) < 0.4


@pytest.mark.parametrize(
    ("eagerness", "least", "most"), [("high", 0.7, 2), ("medium", 2, 4), ("low", 4, 8)]
)
async def test_eagerness_limits_the_wait_for_an_unfinished_sentence(call, eagerness, least, most):
    _, wire = await call(eagerness=eagerness)
    labelled, (phrase,) = said("Can I have the, um,")
    (end,) = await turn_ends(wire, labelled.audio)
    assert least < end - phrase.end < most


async def test_a_number_stays_one_turn_if_the_session_moves_during_a_gap(site, call, model):
    worker, wire = await call()
    labelled, phrases = said(NUMBER, 1.2)
    moment = round(phrases[1].end + 0.7, 1)
    assert await turn_ends(wire, labelled.between(0, moment)) == []
    await site.worker(Puppet(), end_of_turn=EndOfTurn(model))
    await drain(site, worker, wire)
    (end,) = await turn_ends(wire, labelled.between(moment, labelled.audio.seconds))
    assert end > phrases[-1].end
