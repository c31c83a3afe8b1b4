"""Speech to text with Whisper."""

from collections.abc import AsyncIterator, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from stayline import Audio, AudioFormat
from workers.adapters.voice.lane import Lane

FORMAT = AudioFormat("pcm_f32le", 16_000)

_Samples = NDArray[np.float32]

_WINDOW = 30 * FORMAT.sample_rate
_PAUSE = FORMAT.sample_rate // 10
_PAUSES_TRIED = 50
# Whisper makes words up for silence.
_QUIETEST_SPEECH = 0.003


class Transcriber:
    def __init__(self, name: str, language: str | None, device: torch.device) -> None:
        self._processor = WhisperProcessor.from_pretrained(name)
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        self._model = WhisperForConditionalGeneration.from_pretrained(name, dtype=dtype).to(device)
        self._language = language
        self._lane = Lane("stt")
        self.weight_bytes: int = self._model.get_memory_footprint()
        if language is not None:
            # A language that the model does not know fails now, and not in the first call.
            self._transcribe(np.zeros(_PAUSE, np.float32))

    async def transcribe(self, speech: Audio) -> AsyncIterator[str]:
        """Yields the words of each window."""
        for window in _windows(np.frombuffer(speech.data, np.float32)):
            if np.abs(window).max() >= _QUIETEST_SPEECH:
                yield await self._lane.run(self._transcribe, window)

    def _transcribe(self, samples: _Samples) -> str:
        heard = self._processor(samples, sampling_rate=FORMAT.sample_rate, return_tensors="pt")
        features = heard.input_features.to(self._model.device, self._model.dtype)
        tokens = self._model.generate(features, language=self._language)
        return str(self._processor.batch_decode(tokens, skip_special_tokens=True)[0]).strip()


def _windows(samples: _Samples) -> Iterator[_Samples]:
    """Whisper hears 30 s at a time. Cutting at the quietest moment near there spares a word."""
    while len(samples) > _WINDOW:
        start = _WINDOW - _PAUSE * _PAUSES_TRIED
        loudness = np.abs(samples[start:_WINDOW]).reshape(_PAUSES_TRIED, _PAUSE).sum(axis=1)
        cut = start + int(loudness.argmin()) * _PAUSE + _PAUSE // 2
        yield samples[:cut]
        samples = samples[cut:]
    if len(samples):
        yield samples
