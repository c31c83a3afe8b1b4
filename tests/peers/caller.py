"""Drives an app in apps/ or node/: speaks, hangs up, and checks the audio that was played."""

import json
import os
import signal
from contextlib import asynccontextmanager
from importlib.resources import files

import soundfile
import soxr

from stayline_cli.local.child import Child
from tests.peers.scripted import FORMAT, sound, words
from tests.support.sound import as_pcm16
from tests.support.waiting import until

NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "no_proxy": "*",
}
# A developer's own settings could send a client to another service.
UNSET_PREFIXES = ("OPENAI_", "AZURE_", "LIVEKIT_", "OTEL_", "PIPECAT_", "PYTHONPATH", "NODE_")
_SPEECH_SECONDS = 1.5


def seen(child, kind):
    reports = [json.loads(line) for line in child.lines if line.startswith('{"saw"')]
    return [report["value"] for report in reports if report["saw"] == kind]


class Caller:
    def __init__(self, app, played):
        self.app = app
        self._played = played
        self._checked = 0

    def speak(self):
        self.app.signal(signal.SIGUSR1)

    async def hang_up(self):
        self.app.signal(signal.SIGUSR2)
        await until(lambda: not self.app.running)
        assert await self.app.wait() == 0
        assert not (errors := seen(self.app, "error")), errors

    async def hears(self, turn, count=None):
        """Wait until an answer, or its first `count` words, has played with no other audio."""
        expected = sound(words(turn)[:count])
        await self._until(lambda: len(self._unchecked()) >= len(expected))
        assert self._unchecked().startswith(expected)
        if count is None:
            await self._until(lambda: "".join(words(turn)) in "".join(seen(self.app, "words")))
            self._checked += len(expected)

    async def hears_cut_off(self, turn, following):
        """Wait until the `following` answer starts. Return how many ms of `turn` were played."""
        opening = sound(words(following)[:1])
        await self._until(lambda: opening in self._unchecked())
        played, whole = self._unchecked().partition(opening)[0], sound(words(turn))
        assert whole.startswith(played)
        assert len(played) < len(whole)
        self._checked += len(played)
        return round(FORMAT.seconds(len(played)) * 1000)

    def _unchecked(self):
        return self._played.read_bytes()[self._checked :]

    async def _until(self, condition):
        await until(lambda: condition() or seen(self.app, "error") or not self.app.running)
        assert not (errors := seen(self.app, "error")), errors
        assert self.app.running


@asynccontextmanager
async def calling(phone, app, url, key, folder):
    """Start an app. `phone` is the command that runs phone.py or phone.js."""
    speech, played = folder / "speech.pcm", folder / "played.pcm"
    samples, rate = soundfile.read(files("stayline_cli") / "speech" / "sentence.wav")
    samples = soxr.resample(samples[: round(_SPEECH_SECONDS * rate)], rate, FORMAT.sample_rate)
    speech.write_bytes(as_pcm16(samples))
    played.touch()
    unset = [f"-u{name}" for name in os.environ if name.startswith(UNSET_PREFIXES)]
    variables = [f"{name}={value}" for name, value in NO_TELEMETRY.items()]
    arguments = [f"with_{app}", url.split("/")[2], key, speech, played]
    child = await Child.start(app, ["env", *unset, *variables, *phone, *arguments])
    try:
        await child.line_with('"saw": "listening"')
        yield Caller(child, played)
    finally:
        await child.kill()
        print(*(line for line in child.lines if '"saw": "words"' not in line), sep="\n")
