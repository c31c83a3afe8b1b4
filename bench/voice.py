"""Measures the speedup from batching, and the time that the stack adds before the first audio."""

import asyncio
import io
import json
import statistics
import time
import wave
from collections.abc import Awaitable, Callable

import click
from aiohttp import web

from stayline import Adapter, Audio, LoadContext, TurnDetection, connect, events
from stayline_cli.flags import adapter_options
from stayline_cli.listening import listening
from stayline_cli.local.stack import local_stack
from stayline_cli.recording import SENTENCE, read_recording
from stayline_cli.running import asynchronous
from stayline_cli.terminal import ProgressLine, say, show_table
from workers import loader
from workers.conformance.simulated_session import SimulatedSession

_MODELS = {
    "stt": "openai/whisper-base",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "language": "en",
    "max_tokens": "100",
}
_SUBJECTS = ("fox", "sailor", "clock", "river", "baker", "dragon", "train", "garden")


async def _tokens_written(url: str, subject: str) -> int:
    async with connect(url, model="voice", modalities=["text"]) as call:
        await call.send_text(f"Tell me a very long story about a {subject}.")
        async for event in call:
            if isinstance(event, events.ResponseDone) and event.response.usage is not None:
                return event.response.usage.output_tokens
            if isinstance(event, events.Error):
                break
        raise AssertionError(f"No answer: {event}")


async def tokens_per_second(url: str, *, together: bool) -> float:
    """Measure throughput through the whole stack, including each call's open and prefill."""
    began = time.monotonic()
    if together:
        counts = await asyncio.gather(*(_tokens_written(url, subject) for subject in _SUBJECTS))
    else:
        counts = [await _tokens_written(url, subject) for subject in _SUBJECTS]
    return sum(counts) / (time.monotonic() - began)


async def first_audio_through(url: str, speech: Audio) -> float:
    async with connect(url, model="voice", input_format=speech.format) as call:
        for frame in speech.frames(0.02):
            await call.append_audio(frame)
        await call.flush()
        began = time.monotonic()
        await call.commit()
        async for event in call:
            if isinstance(event, events.AudioDelta):
                waited = time.monotonic() - began
                # Cancel the response, or closing the call would wait for it to finish.
                await call.cancel_response()
                return waited
            if isinstance(event, events.Error | events.ResponseDone):
                break
        raise AssertionError(f"No audio: {event}")


async def first_audio_directly(voice: Adapter, speech: Audio) -> float:
    session = SimulatedSession(voice, speech)
    await session.open()
    began = time.monotonic()
    await session.say()
    await session.answer([], only_begin=True)
    waited = time.monotonic() - began
    await session.close()
    return waited


def _instant_stages() -> web.Application:
    """Return a server for all three stages that answers at once."""
    words = ["It", " is", " twelve", " noon.", " Anything", " else?"]
    choices = [*({"delta": {"content": word}} for word in words), {"finish_reason": "stop"}]
    chat = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    with wave.open(file := io.BytesIO(), "wb") as speech:
        speech.setparams((1, 2, 24_000, 0, "NONE", ""))
        speech.writeframes(bytes(24_000))
    answers = {
        "audio/transcriptions": (b'{"text": "What time is it?"}', "application/json"),
        "chat/completions": (chat.encode(), "text/event-stream"),
        "audio/speech": (file.getvalue(), "audio/wav"),
    }

    async def answer(request: web.Request) -> web.Response:
        await request.read()
        body, content_type = answers[request.match_info["path"]]
        return web.Response(body=body, content_type=content_type)

    app = web.Application()
    app.router.add_post("/{path:.*}", answer)
    return app


async def waits_after_turns(
    url: str, speech: Audio, turns: int, progress: ProgressLine
) -> list[float]:
    """Speak in real time, and time each turn from `speech_stopped` to the first audio."""
    frames = Audio(speech.data + bytes(speech.format.byte_count(2)), speech.format).frames(0.02)
    waits: list[float] = []
    detection, stopped_at = TurnDetection(), None
    async with connect(
        url, model="voice", input_format=speech.format, turn_detection=detection
    ) as call:

        async def talk() -> None:
            began = time.monotonic()
            for number, frame in enumerate(frames * (turns + 1)):
                await asyncio.sleep(began + number * 0.02 - time.monotonic())
                await call.append_audio(frame)
            raise AssertionError(f"Only {len(waits)} of {turns} turns were answered")

        async with asyncio.TaskGroup() as tasks:
            talking = tasks.create_task(talk())
            while len(waits) < turns:
                event = await anext(call)
                assert not isinstance(event, events.Error), event
                if isinstance(event, events.SpeechStopped):
                    stopped_at = time.monotonic()
                elif isinstance(event, events.AudioDelta) and stopped_at is not None:
                    waits.append(time.monotonic() - stopped_at)
                    stopped_at = None
                    progress.update("Instant stages", f"turn {len(waits)} of {turns}")
            talking.cancel()
    return waits


async def _measure_stack(speech: Audio, turns: int) -> None:
    waits, stages = {}, ("stt", "chat", "tts")
    async with listening(_instant_stages(), "127.0.0.1", 0, "") as address:
        url = f"http://{address}"
        own = [flag for stage in stages for flag in (f"-o{stage}=any", f"-o{stage}_url={url}")]
        pools = [(stage, "-omodel=any", f"-ourl={url}") for stage in stages]
        fleets = {
            "one worker": [("voice", *own)],
            "three pools": [("voice", *(f"-o{stage}_pool={stage}" for stage in stages)), *pools],
        }
        for name, workers in fleets.items():
            async with local_stack() as stack:
                with ProgressLine() as progress:
                    starting = (stack.worker(*worker) for worker in workers)
                    gateway, *_ = await asyncio.gather(stack.gateway(), *starting)
                    waits[name] = await waits_after_turns(gateway.url, speech, turns, progress)
    _report("ms from the turn's end to first audio", 1000, waits)


async def _alternate(
    progress: ProgressLine, rounds: int, variants: dict[str, Callable[[], Awaitable[float]]]
) -> dict[str, list[float]]:
    """Measure the variants alternately, so that drift in the machine's speed favours neither."""
    results: dict[str, list[float]] = {name: [] for name in variants}
    for index in range(rounds):
        for name, measure in variants.items():
            progress.update(" against ".join(variants), f"round {index + 1} of {rounds}")
            results[name].append(await measure())
            # Let the step that was running at the hang-up finish.
            await asyncio.sleep(0.5)
    return results


def _report(unit: str, scale: float, results: dict[str, list[float]]) -> None:
    figures: dict[str, Callable[[list[float]], float]]
    figures = {"median": statistics.median, "min": min, "max": max}
    rows = [
        {unit: name} | {label: round(of(values) * scale) for label, of in figures.items()}
        for name, values in results.items()
    ]
    show_table(list(rows[0]), rows)
    if len(results) == 2:
        base, other = map(statistics.median, results.values())
        say(f"Ratio of the medians: {other / base:.2f}")


@click.command(context_settings={"show_default": True})
@click.option(
    "--rounds", type=click.IntRange(1), default=3, help="Repeats (5 times as many for first audio)."
)
@click.option("--no-models", is_flag=True, help="Measure only the stack, with instant stages.")
@adapter_options
@asynchronous
async def main(rounds: int, no_models: bool, options: dict[str, str]) -> None:
    """Benchmark the `voice` adapter's throughput and its time to first audio."""
    options, speech = _MODELS | options, read_recording(SENTENCE)
    await _measure_stack(speech, 5 * rounds)
    if no_models:
        return
    async with local_stack() as stack:
        with ProgressLine() as progress:
            progress.update("Loading")
            url = (await stack.gateway()).url
            await stack.worker("voice", *(f"--option={k}={v}" for k, v in options.items()))
            voice = loader.build("voice", options)
            await loader.load(voice, loading := LoadContext(model="voice", slots=8))
            rates = await _alternate(
                progress,
                rounds,
                {
                    "8 calls in turn": lambda: tokens_per_second(url, together=False),
                    "8 calls at once": lambda: tokens_per_second(url, together=True),
                },
            )
            waits = await _alternate(
                progress,
                5 * rounds,
                {
                    "no broker": lambda: first_audio_directly(voice, speech),
                    "whole stack": lambda: first_audio_through(url, speech),
                },
            )
            await voice.sleep(loading)
    _report("tokens per second", 1, rates)
    _report("ms to first audio", 1000, waits)


if __name__ == "__main__":
    main()
