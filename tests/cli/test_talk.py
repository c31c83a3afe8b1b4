"""`stayline talk`, and reading audio files."""

import asyncio

import numpy as np
import pytest
import soundfile

from stayline import Audio, StaylineError
from stayline_cli.recording import SENTENCE, read_recording
from tests.support.adapters import FORMAT, Puppet
from tests.support.command import stayline
from tests.support.sound import tone
from workers.adapters.echo import Echo
from workers.adapters.parrot import Parrot


@pytest.mark.parametrize(
    ("rate", "channels", "subtype", "container"),
    [
        (8000, 1, "PCM_U8", "WAV"),
        (8000, 1, "ULAW", "WAV"),
        (44_100, 2, "PCM_16", "WAV"),
        (48_000, 2, "FLOAT", "WAV"),
        (96_000, 2, "PCM_24", "WAVEX"),
        (22_050, 6, "DOUBLE", "RF64"),
    ],
)
def test_common_wav_formats_are_read(tmp_path, rate, channels, subtype, container):
    path, samples = tmp_path / "in.wav", tone(440, rate, 0.1)
    soundfile.write(path, np.stack([samples] * channels, 1), rate, subtype, format=container)
    audio = read_recording(path)
    assert audio.format.sample_rate == rate
    assert np.abs(np.frombuffer(audio.data, "<i2") / 32768 - samples).max() < 0.02


def test_a_wav_file_with_extra_chunks_and_unknown_sizes_is_read(tmp_path):
    plain, unknown = SENTENCE.read_bytes(), b"\xff\xff\xff\xff"
    odd_chunk = b"junk" + (3).to_bytes(4, "little") + b"abc\0"
    path = tmp_path / "in.wav"
    path.write_bytes(b"RIFF" + unknown + plain[8:36] + odd_chunk + b"data" + unknown + plain[44:])
    assert read_recording(path) == read_recording(SENTENCE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"hello", "as audio"), (SENTENCE.read_bytes()[:44], "no audio")],
    ids=["missing", "text", "empty"],
)
def test_the_error_for_a_bad_file_includes_its_path(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "in.wav").write_bytes(content)
    with pytest.raises(StaylineError, match=cause) as raised:
        read_recording(tmp_path / "in.wav")
    assert "in.wav" in raised.value.message


class Greeter(Parrot):
    async def on_open(self, context):
        context.session.create_response(text="Hello")

    async def respond(self, context):
        if context.text == "Hello":
            yield Audio(bytes(FORMAT.byte_count(0.2)), FORMAT)
            await asyncio.Event().wait()
        async for chunk in super().respond(context):
            yield chunk


@pytest.mark.parametrize(
    ("adapter", "rate"), [(Parrot, 44_100), (Echo, 96_000), (Echo, 8000), (Greeter, 24_000)]
)
async def test_the_reply_is_saved(site, tmp_path, adapter, rate):
    url = await site.serving(adapter(), default_model="test")
    soundfile.write(tmp_path / "in.wav", tone(440, rate, 0.5), rate, "PCM_24")
    result = await stayline("talk", "in.wav", "--url", url, cwd=tmp_path)
    assert (result.status, result.out) == (0, "Wrote 0.5 s to reply.wav\n"), result.err
    assert "Receiving" in result.err
    reply, reply_rate = soundfile.read(tmp_path / "reply.wav")
    assert np.abs(reply - tone(440, reply_rate, 0.5))[100:-100].max() < 0.001


async def test_a_partial_reply_is_saved_and_the_error_text_is_escaped(site, tmp_path):
    url = await site.serving(puppet := Puppet(), default_model="test")
    puppet.play(Audio(bytes(4800), FORMAT, "half"), RuntimeError("\x1b[2Jboom"))
    result = await stayline("talk", SENTENCE, "--url", url, cwd=tmp_path)
    assert r"\x1b[2Jboom" in result.failure()
    assert read_recording(tmp_path / "reply.wav").seconds == pytest.approx(0.1)


@pytest.mark.parametrize(("out", "cause"), [("in.wav", "overwrite"), ("no/r.wav", "Cannot write")])
async def test_a_bad_destination_is_refused_before_the_call(site, tmp_path, out, cause):
    (tmp_path / "in.wav").write_bytes(SENTENCE.read_bytes())
    url = (await site.gateway()).url
    result = await stayline("talk", "in.wav", "--out", out, "--url", url, cwd=tmp_path)
    assert cause in result.failure()
