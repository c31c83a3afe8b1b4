"""Measures a WebSocket call's round trips, and the gateway's CPU, beside WebRTC calls."""

import asyncio
import gc
import itertools
import multiprocessing
import time

import aiohttp
import click
import numpy as np
from aiortc import RTCBundlePolicy, RTCConfiguration, RTCPeerConnection, RTCSessionDescription

from bench.neighbours import time_round_trips
from bench.sampling import Row
from bench.systems import cpu_seconds
from gateway.settings import WebRtcAddress
from gateway.webrtc.audio import FORMAT, FRAME_SECONDS, Speaker
from gateway.webrtc.port import open_port
from stayline import connect
from stayline_cli.local.stack import local_stack
from stayline_cli.recording import SENTENCE, read_recording
from stayline_cli.running import asynchronous
from stayline_cli.terminal import ProgressLine, show_table
from workers.audio.conversion import join

_LOOPBACK = WebRtcAddress("127.0.0.1", "127.0.0.1")
_NO_DETECTION = '{"type":"session.update","session":{"audio":{"input":{"turn_detection":null}}}}'
# The time to start the callers' process, and the time between two of its calls.
_STARTUP, _GAP = 2.0, 0.25


class _Microphone(Speaker):
    """Repeats a recording. All calls share its packets, to leave the CPU to the gateway."""

    packets: dict[bytes, bytes] = {}  # noqa: RUF012

    def __init__(self, frames: list[bytes]) -> None:
        super().__init__(itertools.cycle(frames).__next__)

    def _encode(self, audio: bytes) -> bytes:
        if audio not in self.packets:
            self.packets[audio] = super()._encode(audio)
        return self.packets[audio]


async def _call(http: aiohttp.ClientSession, url: str, frames: list[bytes]) -> RTCPeerConnection:
    configuration = RTCConfiguration(iceServers=[], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE)
    peer = RTCPeerConnection(configuration)
    sender, channel = peer.addTrack(_Microphone(frames)), peer.createDataChannel("oai-events")
    channel.on("open", lambda: channel.send(_NO_DETECTION))
    await open_port(sender.transport.transport.iceGatherer, _LOOPBACK)
    await peer.setLocalDescription(await peer.createOffer())
    async with http.post(url, data=peer.localDescription.sdp, raise_for_status=True) as response:
        await peer.setRemoteDescription(RTCSessionDescription(await response.text(), "answer"))
    # Do not decode what comes back, for the same reason.
    peer.getReceivers()[0]._enabled = False
    return peer


async def _keep_calling(gateway: str, count: int) -> None:
    frames = join([read_recording(SENTENCE)], FORMAT).frames(FRAME_SECONDS)
    url, peers = f"{gateway.replace('ws', 'http', 1)}/v1/realtime/calls?model=echo", []
    async with aiohttp.ClientSession() as http:
        for _ in range(count):
            peers.append((await asyncio.gather(_call(http, url, frames), asyncio.sleep(_GAP)))[0])
    await asyncio.Event().wait()


def _callers(gateway: str, count: int) -> None:
    asyncio.run(_keep_calling(gateway, count))


async def _measure(count: int, seconds: float) -> Row:
    async with local_stack() as stack:
        gateway, _ = await asyncio.gather(
            stack.gateway("--webrtc-host=127.0.0.1", "--max-lag=never"),
            stack.worker("echo", "--slots=1000", "--max-lag=never"),
        )
        context = multiprocessing.get_context("spawn")
        callers = context.Process(target=_callers, args=(gateway.url, count), daemon=True)
        async with connect(gateway.url, model="echo") as call:
            callers.start()
            while_opening = await time_round_trips(call, _STARTUP + count * _GAP)
            began, before = time.monotonic(), cpu_seconds(gateway.process.pid)
            times = await time_round_trips(call, seconds)
            cpu = (cpu_seconds(gateway.process.pid) - before) / (time.monotonic() - began)
        opened = sum("session opened" in line for line in gateway.process.lines)
        callers.kill()
    assert opened == count + 1, f"only {opened - 1} of {count} calls connected"
    p50, p99, most = (round(ms, 1) for ms in np.percentile(times, [50, 99, 100]))
    return {
        "WebRTC calls": count,
        "p50": p50,
        "p99": p99,
        "max": most,
        "max while they open": round(max(while_opening), 1),
        "gateway CPU %": round(cpu * 100),
    }


@click.command(context_settings={"show_default": True})
@click.option("--calls", multiple=True, type=click.IntRange(0), default=(0, 1, 5, 10, 15, 20))
@click.option("--seconds", type=click.FloatRange(1), default=10, help="The length of each sample.")
@asynchronous
async def main(calls: tuple[int, ...], seconds: float) -> None:
    """Report the WebSocket call's round trip in ms. Every WebRTC call speaks and hears speech."""
    gc.freeze()
    rows = []
    with ProgressLine() as progress:
        for count in calls:
            progress.update(f"{count} WebRTC calls")
            rows.append(await _measure(count, seconds))
    show_table(list(rows[0]), rows)


if __name__ == "__main__":
    main()
