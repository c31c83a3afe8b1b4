"""The console and its client, in a real browser."""

import asyncio
import signal

import pytest
from playwright.async_api import expect

from stayline import connect, events
from tests.operations.browser import MARKUP, AudioRecorder, browsing, button, dial, hang_up
from tests.operations.compose import needs
from tests.support.calls import next_of
from tests.support.command import stayline
from tests.support.waiting import TIMEOUT, lease_where, until

pytestmark = [needs("chromium"), pytest.mark.slow]


async def test_a_call_survives_a_killed_gateway_and_a_frozen_gateway(stack, browser):
    *gateways, _ = await asyncio.gather(*(stack.gateway() for _ in range(3)), stack.worker("echo"))
    async with browsing(browser) as page:
        recorder = AudioRecorder(page)
        await page.goto(gateways[2].admin)
        await dial(page, "echo")
        await page.get_by_role("button", name="Microphone").click()
        await recorder.hear_more()
        await gateways[0].process.kill()
        await page.get_by_text("Resumed on gateway-2 after").wait_for()
        await recorder.hear_more()
        gateways[1].process.signal(signal.SIGSTOP)
        await page.get_by_text("Resumed on gateway-3 after").wait_for()
        await page.locator("#route").get_by_text("generation 3").wait_for()
        await page.get_by_role("button", name="Microphone").click()
        await page.locator("#turns").get_by_text("completed").wait_for()
        spoken = [frame for _, frame in sorted(recorder.sent.items())]
        await until(lambda: len(recorder.received) >= len(spoken))
        assert recorder.received == spoken
        assert any(b"".join(spoken))
        moments = await page.locator("#timeline b").all_inner_texts()
        assert moments == ["opened", "claimed", *["detached", "resumed"] * 2]
        reasons = await page.locator("#timeline .tag").all_inner_texts()
        assert reasons[0] == "gateway lost"
        await hang_up(page)


async def test_speech_is_answered_and_interrupted_and_html_is_escaped(stack, browser, tmp_path):
    key = await stayline("keys", "new", "acme", "--keys", keys := tmp_path / "keys.toml")
    gateway, _ = await asyncio.gather(
        stack.gateway(f"--keys={keys}", "--admin-token=sesame"),
        stack.worker("parrot", "--vad=light"),
    )
    login = {"username": "", "password": "sesame"}
    async with browsing(browser, http_credentials=login) as page:
        await page.goto(gateway.admin)
        await page.get_by_label("API key").fill(key.out.strip())
        await dial(page, "parrot")
        await page.get_by_label("Message").fill(MARKUP)
        await page.keyboard.press("Enter")
        await page.locator(".bubble.model").get_by_text(MARKUP).wait_for()
        await page.get_by_role("button", name="Microphone").click()
        # The microphone repeats the sentence while the reply is playing, which interrupts it.
        await page.locator(".bubble.model.interrupted").first.wait_for()
        await page.locator("#turns").get_by_text("cancelled").first.wait_for()
        assert await page.locator(".notice.bad, #talk img").count() == 0
        await hang_up(page)


async def test_an_operator_finds_a_call_drains_its_worker_and_purges_it(stack, store, browser):
    gateway, worker = await asyncio.gather(stack.gateway(), stack.worker("parrot"))
    async with (
        browsing(browser) as page,
        connect(gateway.url, model="parrot"),
        connect(gateway.url, model="parrot", metadata={"name": MARKUP}) as call,
    ):
        await stack.worker("parrot")
        await page.goto(gateway.admin)
        await page.locator("#totals").get_by_text("2 of 16").wait_for()
        await page.get_by_label("Search").fill(f"name={MARKUP}")
        await page.locator("#sessions tr").nth(1).wait_for(state="detached")
        await page.locator("#sessions").get_by_text(MARKUP).click()
        await page.get_by_label("Drain worker-1").click()
        dialog = page.get_by_role("dialog")
        await dialog.get_by_text("2 calls will move to another worker").wait_for()
        assert await dialog.locator(".warning").count() == 0
        await button(dialog, "Drain").click()
        await page.locator("#timeline").get_by_text("worker draining").wait_for()
        assert await worker.process.wait() == 0
        await lease_where(store, call.session.id, term=2)
        assert (await page.title(), await page.locator("main img").count()) == ("Stayline", 0)
        await button(page, "End call").click()
        await button(dialog, "End and purge").click()
        assert (await next_of(call, events.SessionClosed)).reason == "operator_close"
        await page.locator("#detail").get_by_text(MARKUP).wait_for(state="detached")
        await page.locator("#sessions").get_by_text("No sessions").wait_for()


async def test_the_client_rejects_invalid_events_and_keeps_the_call(stack, browser):
    gateway, _ = await asyncio.gather(
        stack.gateway("--max-event-size=65536"), stack.worker("parrot")
    )
    app = """async (url) => {
      const { connect } = await import("./stayline.js");
      const call = await connect(url, { model: "parrot" });
      const next = (type) => new Promise((resolve) => call.addEventListener(type, resolve));
      const codes = [];
      try { call.send({ type: "session.heartbeat" }); } catch (error) { codes.push(error.code); }
      try { call.appendAudio(new ArrayBuffer(120000)); } catch (error) { codes.push(error.code); }
      call.sendText("hello");
      const { detail } = await next("response.done");
      call.close();
      await next("end");
      return [codes, detail.response.status, call.resumes];
    }"""
    async with browsing(browser) as page:
        await page.goto(gateway.admin)
        outcome = await asyncio.wait_for(page.evaluate(app, gateway.url), TIMEOUT)
    assert outcome == [["bad_event", "event_too_large"], "completed", 0]


async def test_the_page_names_a_lost_worker_and_an_outage(stack, redis, page):
    gateway, worker = await asyncio.gather(stack.gateway(), stack.worker("parrot", "--vad=light"))
    state, status = page.locator("#call-state"), page.locator("#status .pill")
    await page.goto(gateway.admin)
    await dial(page, "parrot")
    await worker.process.kill()
    await page.get_by_role("log").get_by_text("Lost worker-1").wait_for()
    await expect(state).to_have_text("waiting for a worker")
    await page.locator("#detail").get_by_text("Waiting for another worker").wait_for()
    await stack.worker("parrot", "--vad=light")
    await page.get_by_role("log").get_by_text("Moved to worker-2").wait_for()
    await expect(state).to_have_text("connected")

    await redis.process.kill()
    # A request that reads Redis fails only after 10 s, and the page must not wait for that.
    await expect(status).to_have_text("Redis unreachable", timeout=8000)
    await expect(page.get_by_role("alert")).to_contain_text("gateway-1 cannot reach Redis")
    await expect(state).to_have_text("waiting for Redis")
    await gateway.process.kill()
    await expect(status).to_have_text("gateway unreachable")
    await expect(state).to_have_text("reconnecting")
