"""Runs headless Chromium with a fake microphone that repeats one sentence."""

import base64
import json
import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from stayline import Audio
from stayline_cli.recording import SENTENCE, read_recording, write_recording
from tests.support.waiting import TIMEOUT, until

MARKUP = '<img src=x onerror="document.title=1"></td><b>'

expect.set_options(timeout=TIMEOUT * 1000)


@asynccontextmanager
async def chromium(folder):
    sentence = read_recording(SENTENCE)
    pause = bytes(sentence.format.byte_count(2))
    write_recording(file := folder / "voice.wav", Audio(sentence.data + pause, sentence.format))
    flags = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={file}",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--allow-loopback-in-peer-connection",
        "--autoplay-policy=no-user-gesture-required",
        "--disable-gpu",
    ]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags
        )
        yield browser
        await browser.close()


@asynccontextmanager
async def browsing(browser, **settings):
    """Yield a page. Fails afterwards if the page had an error or requested an external URL."""
    page, errors, asked = await browser.new_page(**settings), [], []
    page.set_default_timeout(TIMEOUT * 1000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda log: "Security Policy" in log.text and errors.append(log.text))
    page.on("request", lambda request: asked.append(request.url))
    try:
        yield page
    finally:
        await page.close()
    assert errors == []
    assert [url for url in asked if not url.startswith("http://127.0.0.1:")] == []


class AudioRecorder:
    """Records the audio that a page sends and receives on all of its WebSockets."""

    def __init__(self, page):
        self.sent, self.received, self.sent_types = {}, [], []
        page.on("websocket", self._watch)

    def _watch(self, socket):
        socket.on("framesent", self._on_sent)
        socket.on("framereceived", self._on_received)

    def _on_sent(self, frame):
        self.sent_types.append((event := json.loads(frame))["type"])
        if "audio" in event:
            self.sent[event["client_event_seq"]] = base64.b64decode(event["audio"])

    def _on_received(self, frame):
        if (event := json.loads(frame))["type"] == "response.output_audio.delta":
            self.received.append(base64.b64decode(event["delta"]))

    async def hear_more(self):
        wanted = len(self.received) + 25
        await until(lambda: len(self.received) > wanted)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def dial(page, model):
    await page.get_by_label("Model").select_option(model)
    await button(page, "Call").click()
    await expect(page.locator("#call-state")).to_have_text("connected")


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")


async def hang_up(page):
    await button(page, "Hang up").click()
    await page.get_by_text("You hung up").wait_for()
