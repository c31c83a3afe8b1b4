"""Plays calls through a gateway, Redis and a worker, faster than real time."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from bench.turns import adapter
from bench.turns.calls import FRAME_SECONDS, Detected, LabelledCall, Scene
from bench.turns.model_file import smart_turn_file
from stayline import Call, Eagerness, StaylineError, TurnDetection, connect, events
from stayline_cli.local.stack import local_stack
from workers.audio.smart_turn import SmartTurn

# The precision of the time at which an interruption stops the answer.
_STEP = 2 * FRAME_SECONDS


async def detect(
    files: Sequence[Path], on_call: Callable[[int], None], vad: str, eagerness: Eagerness | None
) -> list[Detected]:
    detection = TurnDetection(eagerness=eagerness)
    model, results = SmartTurn(model_file := str(smart_turn_file())), []
    async with local_stack() as stack:
        stack.environment["STAYLINE_MAX_LAG"] = "never"
        url = (await stack.gateway()).url
        flags = (f"--vad={vad}", f"--turn-model={model_file}")
        worker = await stack.worker(f"{adapter.__file__}:Labels", *flags)
        for index, path in enumerate(files):
            on_call(index)
            labelled = LabelledCall.read(path)
            turns = path.with_suffix(f".{os.getpid()}.turns")
            turns.write_text("")
            async with connect(
                url,
                model="labels",
                input_format=labelled.format,
                metadata={"call": str(path), "turns": str(turns)},
                turn_detection=detection,
            ) as call:
                player = _Player(call, labelled)
                for scene in labelled.scenes:
                    await player.play(scene)
            for start, end in map(str.split, turns.read_text().splitlines()):
                player.detected.turns.append((float(start), float(end)))
            turns.unlink()
            if eagerness:
                player.detected.model_seconds = [_model_seconds(model, labelled)]
            results.append(player.detected)
        if any("turn model gave no result" in line for line in worker.process.lines):
            raise StaylineError(
                "overloaded", "The model missed a deadline: the machine is too busy"
            )
    return results


def _model_seconds(model: SmartTurn, call: LabelledCall) -> float:
    """Measure the CPU time of the worker's code for one pause, on the call's first turns."""
    times = []
    for scene in [scene for scene in call.scenes if scene.kind == "turn"][:3]:
        speech = call.between(scene.start, scene.phrases[-1].end)
        began = time.thread_time()
        model.probability([speech])
        times.append(time.thread_time() - began)
    return statistics.median(times)


class _Player:
    def __init__(self, call: Call, labelled: LabelledCall) -> None:
        self.detected = Detected()
        self._call = call
        self._labelled = labelled
        self._position = 0.0
        self._is_answering = False

    async def play(self, scene: Scene) -> None:
        # The labels say when the agent speaks, so that all systems meet the same situations.
        if scene.kind != "turn":
            await self._call.create_response()
            await self._read_until(events.AudioDelta)
        if scene.kind == "interruption":
            await self._send_until(scene.phrases[0].start // _STEP * _STEP)
            while self._is_answering and self._position + _STEP < scene.end:
                await self._send_until(self._position + _STEP)
        await self._send_until(scene.end)
        if self._is_answering:
            await self._call.cancel_response()
            await self._read_until(events.ResponseDone)

    async def _send_until(self, position: float) -> None:
        """Send the audio up to `position`, and read all the events that it causes."""
        for frame in self._labelled.between(self._position, position).frames(FRAME_SECONDS):
            await self._call.append_audio(frame)
        self._position = position
        await self._call.send(events.TurnSignal(event="sent"))
        await self._read_until(events.TurnEvent)

    async def _read_until(self, wanted: type[events.ServerEvent]) -> None:
        async for event in self._call:
            if isinstance(event, events.Error):
                raise StaylineError.from_info(event.error)
            if isinstance(event, events.ResponseDone):
                self._is_answering = False
            elif isinstance(event, events.ResponseCreated):
                self._is_answering = True
            elif isinstance(event, events.SpeechStarted):
                self.detected.starts.append(self._position)
            if isinstance(event, wanted):
                return
