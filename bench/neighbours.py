"""Measures one call's round trips while another client floods the same gateway and worker."""

import asyncio
import base64
import gc
import json
import multiprocessing
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp
import click
import numpy as np

from stayline import Call, connect, events
from stayline_cli.load.caller import FRAME_BYTES, FRAME_SECONDS
from stayline_cli.local.stack import local_stack
from stayline_cli.running import asynchronous
from stayline_cli.terminal import ProgressLine, show_table


def _append(size: int) -> dict[str, Any]:
    return {"type": "input_audio_buffer.append", "audio": base64.b64encode(bytes(size)).decode()}


def _item(size: int) -> dict[str, Any]:
    content = [{"type": "input_audio", "audio": _append(size)["audio"]}]
    item = {"type": "message", "role": "user", "content": content}
    return {"type": "conversation.item.create", "item": item}


def _padded(size: int) -> dict[str, Any]:
    return {"type": "input_audio_buffer.clear", "unknown_field": "x" * size}


def _tools(values: int) -> dict[str, Any]:
    tool = {"type": "function", "name": "f", "parameters": {"enum": [0] * values}}
    return {"type": "session.update", "session": {"tools": [tool]}}


def _instructions() -> dict[str, Any]:
    return {"type": "session.update", "session": {"instructions": "Be brief."}}


# A flood sends its events once, and then repeats the last one.
FLOODS: dict[str, Callable[[], list[dict[str, Any]]]] = {
    "none": list,
    "tiny appends": lambda: [_append(2)],
    "256 KiB events": lambda: [_append(196_000)],
    "1 MiB events": lambda: [_append(786_000)],
    "15 MiB events": lambda: [_append(11_700_000)],
    "15 MiB items": lambda: [_item(11_700_000)],
    "1 MiB of padding": lambda: [_padded(1_048_000)],
    "15 MiB of padding": lambda: [_padded(15_600_000)],
    "largest tools": lambda: [_tools(130_000)],
    "updates after tools": lambda: [_tools(130_000), _instructions()],
}


def flood(url: str, name: str) -> None:
    """Send a flood. This runs in its own process, so that it does not delay the measuring call."""
    if frames := [json.dumps(event, separators=(",", ":")) for event in FLOODS[name]()]:
        with suppress(ConnectionError):
            asyncio.run(_flood(url, frames))


async def _flood(url: str, frames: list[str]) -> None:
    async def acknowledge() -> None:
        async for message in socket:
            if (number := message.json().get("server_event_seq")) is not None:
                await socket.send_json({"type": "session.event_ack", "server_event_seq": number})

    async with (
        aiohttp.ClientSession() as http,
        http.ws_connect(f"{url}/v1/realtime?model=echo") as socket,
    ):
        reading = asyncio.create_task(acknowledge())
        for frame in frames[:-1]:
            await socket.send_str(frame)
        while not reading.done():
            await socket.send_str(frames[-1])
            await asyncio.sleep(0)


async def time_round_trips(call: Call, seconds: float) -> list[float]:
    """Send one frame at a time to `echo`, and return each round trip in ms."""
    times, end = [], time.monotonic() + seconds
    while (sent := time.monotonic()) < end:
        await call.append_audio(bytes(FRAME_BYTES))
        while not isinstance(await anext(call), events.AudioDelta):
            pass
        times.append((time.monotonic() - sent) * 1000)
        await asyncio.sleep(FRAME_SECONDS)
    return times


async def round_trips(name: str, seconds: float) -> list[float]:
    async with local_stack() as stack:
        gateway, _ = await asyncio.gather(stack.gateway(), stack.worker("echo"))
        flooder = multiprocessing.get_context("spawn").Process(
            target=flood, args=(gateway.url, name), daemon=True
        )
        async with connect(gateway.url, model="echo") as call:
            flooder.start()
            times = await time_round_trips(call, seconds)
        flooder.kill()
        return times


@click.command(context_settings={"show_default": True})
@click.option("--seconds", type=click.FloatRange(1), default=10, help="The duration of a flood.")
@asynchronous
async def main(seconds: float) -> None:
    """Report the neighbour's round trip under each flood, in ms."""
    gc.freeze()
    rows = []
    with ProgressLine() as progress:
        for name in FLOODS:
            progress.update(name)
            times = await round_trips(name, seconds)
            p50, p99, most = (round(ms, 1) for ms in np.percentile(times, [50, 99, 100]))
            rows.append({"flood": name, "p50": p50, "p99": p99, "max": most})
    show_table(list(rows[0]), rows)


if __name__ == "__main__":
    main()
