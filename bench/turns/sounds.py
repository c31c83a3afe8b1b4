"""Makes the parts of a call: speech from Piper and from recordings, coughs, and noise."""

import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import soxr
from numpy.typing import NDArray

from bench.environments import ROOT
from bench.turns.texts import PHONEMES
from stayline import StaylineError
from stayline_cli.recording import read_recording

RATE = 24_000
CACHE = ROOT / "build" / "bench" / "turns"

Samples = NDArray[np.float64]

_RECORDINGS = Path("/usr/share/pocketsphinx/test/data")
_BLOCK = RATE // 100


def spoken(voice: str, text: str) -> Samples:
    """Return synthetic speech, without silence at its ends and with a level of 0 dB."""
    path = CACHE / "speech" / f"{voice}-{hashlib.sha256(text.encode()).hexdigest()[:16]}.npy"
    if not path.exists():
        from piper import SynthesisConfig

        piper = _piper(voice)
        # Without its random variation, Piper gives the same audio in every run.
        config = SynthesisConfig(noise_scale=0, noise_w_scale=0)
        chunks = piper.synthesize(PHONEMES.get(text, text), config)
        samples = np.concatenate([chunk.audio_float_array for chunk in chunks])
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, soxr.resample(samples, piper.config.sample_rate, RATE))
    return _trimmed(np.load(path).astype(float))


@cache
def _piper(voice: str) -> Any:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    locale, speaker, quality = voice.split("-")
    file = f"{locale[:2]}/{locale}/{speaker}/{quality}/{voice}.onnx"
    hf_hub_download("rhasspy/piper-voices", f"{file}.json")
    return PiperVoice.load(hf_hub_download("rhasspy/piper-voices", file))


def recorded(patterns: Sequence[str]) -> list[Samples]:
    """Return human speech, without silence at its ends and with a level of 0 dB."""
    if not _RECORDINGS.exists():
        raise StaylineError("bad_file", "Install Debian's package pocketsphinx-testdata")
    clips = []
    for path in (path for pattern in patterns for path in sorted(_RECORDINGS.glob(pattern))):
        data = path.read_bytes() if path.suffix == ".raw" else read_recording(path).data
        samples = np.frombuffer(data, "<i2").astype(float)
        speech = _normalised(soxr.resample(samples - samples.mean(), 16_000, RATE))
        # The noise of the room is too loud for `_trimmed`. Speech is within 15 dB of the mean.
        power = np.convolve(_power(speech), np.ones(5) / 5, "same")
        clips.append(_between(speech, power > 10**-1.5))
    return clips


def halves(speech: Samples) -> list[Samples]:
    """Cut speech at the quietest 50 ms of its middle third."""
    power = np.convolve(_power(speech), np.ones(5), "same")
    third = len(power) // 3
    cut = (third + int(power[third : 2 * third].argmin())) * _BLOCK
    return [speech[:cut], speech[cut:]]


def cough(random: np.random.Generator) -> Samples:
    """Return one or two bursts of decaying noise, each of which ends in a short voiced sound."""
    bursts = []
    for _ in range(random.integers(1, 3)):
        time = np.arange(round(random.uniform(0.2, 0.35) * RATE)) / RATE
        pulses = np.diff(np.floor(time * random.uniform(150, 300)), prepend=0)
        source = random.normal(size=len(time)) * np.exp(-time / 0.06)
        source += 4 * pulses * np.exp(-(((time - 0.6 * time[-1]) / 0.05) ** 2))
        hertz = np.fft.rfftfreq(len(time), 1 / RATE)
        formants = np.array([[500], [1500], [2600]]) * random.uniform(0.8, 1.2)
        shape = (1 / (1 + ((hertz - formants) / 200) ** 2)).sum(axis=0)
        bursts.append(np.fft.irfft(np.fft.rfft(source) * shape, len(time)))
    return _normalised(np.concatenate(bursts))


def pink_noise(length: int, random: np.random.Generator) -> Samples:
    """Return pink noise from 50 Hz upwards, with a level of 0 dB."""
    size = 1 << length.bit_length()
    hertz = np.fft.rfftfreq(size, 1 / RATE)
    shape = (hertz >= 50) / np.sqrt(np.maximum(hertz, 1))
    return _normalised(np.fft.irfft(np.fft.rfft(random.normal(size=size)) * shape)[:length])


def babble(
    sentences: Sequence[Samples], talkers: int, length: int, random: np.random.Generator
) -> Samples:
    """Return people who talk at once, each at a different pitch, with a total level of 0 dB."""
    total = np.zeros(length)
    for _ in range(talkers):
        parts = [
            np.pad(sentences[index], (0, round(random.uniform(0.1, 0.5) * RATE)))
            for index in random.permutation(len(sentences))
        ]
        talk = soxr.resample(np.concatenate(parts), RATE, RATE * random.uniform(0.85, 1.15))
        total += np.resize(np.roll(talk, random.integers(len(talk))), length)
    return _normalised(total)


def _power(samples: Samples) -> Samples:
    blocks = samples[: len(samples) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)
    power: Samples = np.square(blocks).mean(axis=1)
    return power


def _trimmed(samples: Samples) -> Samples:
    """Drop the ends that are more than 30 dB below the loudest 10 ms."""
    power = _power(samples)
    return _between(samples, power > power.max() / 1000)


def _between(samples: Samples, is_loud: NDArray[np.bool]) -> Samples:
    loud = np.flatnonzero(is_loud)
    return _normalised(samples[loud[0] * _BLOCK : (loud[-1] + 1) * _BLOCK])


def _normalised(samples: Samples) -> Samples:
    return samples / float(np.sqrt(np.square(samples).mean()))
