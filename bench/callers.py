"""Measures the longest gap in one call's audio when its gateway is killed or drained."""

import asyncio
import base64
import itertools
import shutil
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from importlib.resources import files

import aiohttp
import click
from aiohttp import web
from playwright.async_api import async_playwright

import stayline
from bench.sampling import Row, spread
from stayline_cli.listening import listening
from stayline_cli.local.stack import local_stack
from stayline_cli.running import asynchronous
from stayline_cli.terminal import ProgressLine, show_table

_Arrivals = Callable[[], Awaitable[list[float]]]
"""Returns the time of each piece of audio that the caller has received, in seconds."""
_Caller = Callable[[list[str]], AbstractAsyncContextManager[_Arrivals]]

_WARM_UP, _SECONDS_AFTER_FAULT = 1.5, 3.5
_PAGE = """async ([transport, urls]) => {
  const arrivals = (window.arrivals = []);
  if (transport === "stayline") {
    const session = { audio: { input: { sample_rate_hz: 24000 } } };
    const call = await (await import("/stayline.js")).connect(urls, { model: "echo", session });
    call.on("response.output_audio.delta", () => arrivals.push(performance.now() / 1000));
    return void setInterval(() => call.appendAudio(new Int16Array(480)), 20);
  }
  let peer, packets;
  window.RTCPeerConnection = class extends RTCPeerConnection {
    constructor(configuration) { super(configuration); peer = this; }
  };
  await (await import("/webrtc.js")).connect(urls, { model: "echo" });
  setInterval(() => {
    const latest = peer.getReceivers()[0]?.getSynchronizationSources()[0]?.rtpTimestamp;
    if (latest !== undefined && latest !== packets) arrivals.push(performance.now() / 1000);
    packets = latest;
  }, 10);
}"""
_BROWSER_FLAGS = (
    "--use-fake-ui-for-media-stream",
    "--use-fake-device-for-media-stream",
    "--allow-loopback-in-peer-connection",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


async def _stream(
    socket: aiohttp.ClientWebSocketResponse, frame: object, kind: str, arrivals: list[float]
) -> None:
    """Send a frame every 20 ms until the socket closes, and return each mark at once."""

    async def speak() -> None:
        began = time.monotonic()
        with suppress(ConnectionError):
            for index in itertools.count():
                await asyncio.sleep(began + index * 0.02 - time.monotonic())
                await socket.send_json(frame)

    speaking = asyncio.create_task(speak())
    try:
        with suppress(ConnectionError):
            while (message := await socket.receive()).type is aiohttp.WSMsgType.TEXT:
                event = message.json()
                if kind in (event.get("type"), event.get("event")):
                    arrivals.append(time.monotonic())
                elif event.get("event") == "mark":
                    await socket.send_json(event)
    finally:
        speaking.cancel()


@asynccontextmanager
async def _running(
    call: Callable[[aiohttp.ClientSession, list[float]], Awaitable[None]],
) -> AsyncIterator[_Arrivals]:
    arrivals: list[float] = []

    async def so_far() -> list[float]:
        return arrivals

    async with aiohttp.ClientSession() as http:
        task = asyncio.ensure_future(call(http, arrivals))
        yield so_far
        task.cancel()


@asynccontextmanager
async def _sidecar(urls: list[str]) -> AsyncIterator[_Arrivals]:
    async def call(http: aiohttp.ClientSession, arrivals: list[float]) -> None:
        socket = await http.ws_connect(f"{sidecar.realtime_url}?model=echo")
        frame = {
            "type": "input_audio_buffer.append",
            "audio": base64.b64encode(bytes(960)).decode(),
        }
        await _stream(socket, frame, "response.output_audio.delta", arrivals)

    async with stayline.sidecar(urls) as sidecar, _running(call) as arrivals:
        yield arrivals


def _phone(urls: list[str]) -> AbstractAsyncContextManager[_Arrivals]:
    """A provider that dials the next gateway at once."""
    start = {"callSid": "CA1", "streamSid": "MZ1", "mediaFormat": {"encoding": "audio/x-mulaw"}}
    frame = {"event": "media", "media": {"payload": base64.b64encode(b"\xff" * 160).decode()}}

    async def call(http: aiohttp.ClientSession, arrivals: list[float]) -> None:
        for url in urls:
            socket = await http.ws_connect(f"{url}/v1/phone/twilio?model=echo")
            await socket.send_json({"event": "start", "start": start})
            await _stream(socket, frame, "media", arrivals)

    return _running(call)


@asynccontextmanager
async def _browser(module: str, urls: list[str]) -> AsyncIterator[_Arrivals]:
    app = web.Application()
    app.router.add_static("/", str(files("stayline") / "javascript"), show_index=True)
    async with listening(app, "127.0.0.1", 0, "") as address, async_playwright() as playwright:
        program = shutil.which("chromium")
        browser = await playwright.chromium.launch(executable_path=program, args=_BROWSER_FLAGS)
        await (page := await browser.new_page()).goto(f"http://{address}/")
        await page.evaluate(_PAGE, [module, urls])
        yield lambda: page.evaluate("arrivals")
        await browser.close()


_CALLERS: dict[str, _Caller] = {
    "sidecar": _sidecar,
    "phone": _phone,
    "browser-websocket": partial(_browser, "stayline"),
    "browser-webrtc": partial(_browser, "webrtc"),
}
_FAULTS = {"killed": signal.SIGKILL, "drained": signal.SIGTERM}


async def _longest_gap(caller: _Caller, fault: signal.Signals) -> float:
    async with local_stack() as stack:
        *gateways, _ = await asyncio.gather(
            *(stack.gateway("--webrtc-host=127.0.0.1") for _ in range(2)), stack.worker("echo")
        )
        async with caller([gateway.url for gateway in gateways]) as arrivals:
            await asyncio.sleep(_WARM_UP)
            before = len(await arrivals())
            gateways[0].process.signal(fault)
            await asyncio.sleep(_SECONDS_AFTER_FAULT)
            times = (await arrivals())[before - 1 :]
    assert times[-1] - times[0] > _SECONDS_AFTER_FAULT - 0.5, "the call did not go on"
    return max(later - earlier for earlier, later in itertools.pairwise(times)) * 1000


@click.command(context_settings={"show_default": True})
@click.argument("callers", nargs=-1, type=click.Choice(list(_CALLERS)))
@click.option("--rounds", type=click.IntRange(1), default=3, help="Repeats, in new processes.")
@asynchronous
async def main(callers: tuple[str, ...], rounds: int) -> None:
    """Report the gap in ms, as: median (min-max). Without a fault, the gap is 20 ms."""
    rows: list[Row] = []
    with ProgressLine() as progress:
        for name in callers or _CALLERS:
            rows.append({"caller": name})
            for fault, number in _FAULTS.items():
                progress.update(name, fault)
                gaps = [await _longest_gap(_CALLERS[name], number) for _ in range(rounds)]
                rows[-1][fault] = spread(gaps, 0)
    show_table(list(rows[0]), rows)


if __name__ == "__main__":
    main()
