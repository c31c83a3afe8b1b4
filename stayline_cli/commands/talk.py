from pathlib import Path

import anyio
import click

from stayline import Audio, AudioFormat, Call, StaylineError, connect, events
from stayline_cli.flags import flag, gateway_flags
from stayline_cli.recording import check_writable, read_recording, write_recording
from stayline_cli.running import asynchronous
from stayline_cli.terminal import ProgressLine, say

_FRAME_SECONDS = 0.1
_HIGHEST_REPLY_RATE = 48_000


@click.command()
@click.argument("recording", metavar="FILE.wav", type=click.Path(path_type=Path))
@gateway_flags
@flag("--model", show_default="the gateway's default model")
@flag("--out", type=click.Path(path_type=Path), default="reply.wav", help="The reply file.")
@asynchronous
async def talk(
    recording: Path, urls: tuple[str, ...], api_key: str | None, model: str | None, out: Path
) -> None:
    """Send a recording to a model, and save the model's reply."""
    question = read_recording(recording)
    if out.exists() and out.samefile(recording):
        raise click.UsageError(f"The reply would overwrite {recording}: pass another --out.")
    check_writable(out)
    with ProgressLine() as progress:
        turn = _Turn(question, progress)
        try:
            await turn.run(urls, api_key, model)
        finally:
            # Save a partial reply even if the call failed.
            if turn.reply.data:
                write_recording(out, turn.reply)
                progress.say(f"Wrote {turn.reply.seconds:.1f} s to {out}")
    if not turn.reply.data:
        say("The reply had no audio")


class _Turn:
    def __init__(self, question: Audio, progress: ProgressLine) -> None:
        self._question = question
        self._progress = progress
        self._format = AudioFormat("pcm16", min(question.format.sample_rate, _HIGHEST_REPLY_RATE))
        self._received = bytearray()

    @property
    def reply(self) -> Audio:
        return Audio(bytes(self._received), self._format)

    async def run(self, urls: tuple[str, ...], api_key: str | None, model: str | None) -> None:
        self._progress.update("Connecting")
        sent = self._question.format
        async with (
            connect(
                urls, api_key=api_key, model=model, input_format=sent, output_format=self._format
            ) as call,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(self._speak, call)
            await self._listen(call)
            tasks.cancel_scope.cancel()

    async def _speak(self, call: Call) -> None:
        total = self._question.seconds
        for index, frame in enumerate(self._question.frames(_FRAME_SECONDS)):
            self._progress.update("Sending", f"{index * _FRAME_SECONDS:.1f} of {total:.1f} s")
            await call.append_audio(frame)
        await call.commit()
        self._progress.update("Waiting for the reply")

    async def _listen(self, call: Call) -> None:
        progress, committed = self._progress, False
        async for event in call:
            match event:
                case events.AudioDelta():
                    self._received += event.delta
                    seconds = self._format.seconds(len(self._received))
                    progress.update("Receiving", f"{seconds:.1f} s")
                case events.InputCommitted():
                    committed = True
                case events.InputTranscribed():
                    progress.say(f"Heard: {event.transcript}")
                case events.TranscriptDone(transcript=words) | events.TextDone(text=words) if words:
                    progress.say(f"Reply: {words}")
                case events.SessionResumed():
                    progress.say(f"Resumed on {call.gateway}")
                case events.Error():
                    raise StaylineError.from_info(event.error)
                case events.ResponseDone() if _is_superseded(event.response):
                    # The recording has interrupted a greeting. Its reply is the next response.
                    self._received.clear()
                case events.ResponseDone() if event.response.status != "completed":
                    raise _unfinished(event.response)
                case events.ResponseDone() | events.ResponseListen() if committed:
                    return


def _is_superseded(response: events.ResponseInfo) -> bool:
    return response.status_details is not None and response.status_details.reason == "superseded"


def _unfinished(response: events.ResponseInfo) -> StaylineError:
    details = response.status_details
    if details and details.error:
        return StaylineError.from_info(details.error)
    return StaylineError(
        (details and details.reason) or response.status, f"The reply's status is {response.status}"
    )
