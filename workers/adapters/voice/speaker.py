"""Text to speech with Piper, on the CPU."""

import re
from pathlib import Path

from huggingface_hub import hf_hub_download
from piper import PiperVoice

from stayline import Audio, AudioFormat
from workers.adapters.voice.lane import Lane

_VOICES = "rhasspy/piper-voices"
_VOICE_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")


class Speaker:
    def __init__(self, name: str) -> None:
        self._voice = PiperVoice.load(_find(name))
        self._format = AudioFormat("pcm16", self._voice.config.sample_rate)
        self._lane = Lane("tts")

    async def speak(self, sentence: str) -> Audio:
        """One chunk for a sentence, so that a takeover finds all of it said or none."""
        return Audio(await self._lane.run(self._synthesize, sentence), self._format, sentence)

    def _synthesize(self, sentence: str) -> bytes:
        words = re.sub(r"[*#`_]", " ", sentence)
        return b"".join(chunk.audio_int16_bytes for chunk in self._voice.synthesize(words))


def _find(name: str) -> Path:
    path = Path(name)
    if path.is_file():
        return path
    if path.is_dir():
        if len(models := list(path.glob("*.onnx"))) != 1:
            raise ValueError(f"the folder must hold one .onnx file, and holds {len(models)}")
        return models[0]
    if (match := _VOICE_NAME.fullmatch(name)) is None:
        raise ValueError("it is no file or folder, nor a name like en_US-ljspeech-medium")
    locale, language, speaker, quality = match.groups()
    file = f"{language}/{locale}/{speaker}/{quality}/{name}.onnx"
    hf_hub_download(_VOICES, f"{file}.json")
    return Path(hf_hub_download(_VOICES, file))
