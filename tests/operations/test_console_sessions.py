"""The console's session list, session panel and drain dialog, on one gateway and one worker."""

import asyncio
import re
from contextlib import AsyncExitStack

import aiohttp
import pytest
from playwright.async_api import expect

from broker.admin import directory
from gateway.auth.keys import add_key
from stayline import connect, events
from tests.operations.browser import MARKUP, button
from tests.operations.compose import needs

pytestmark = [needs("chromium"), pytest.mark.slow]

# Returns the lowest contrast ratio of any pill or tag, as WCAG defines it.
LOWEST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  const luminance = (colour) => {
    canvas.clearRect(0, 0, 1, 1);
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) =>
      byte <= 10 ? byte / 255 / 12.92 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  return Math.min(...[...document.querySelectorAll(".pill, .tag")].map((element) => {
    const { color, backgroundColor } = getComputedStyle(element);
    const ratio = luminance(color) / luminance(backgroundColor);
    return Math.max(ratio, 1 / ratio);
  }));
}"""
ADD_A_PILL_OF_EACH_COLOUR = """async () => {
  const { pill } = await import("./dom.js");
  document.body.append(...["active", "queued", "ended", "failed"].map(pill));
}"""


@pytest.fixture(scope="module")
async def fleet(shared_stack, tmp_path_factory):
    """The gateway, and each tenant's key."""
    file = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys = {tenant: add_key(file, tenant) for tenant in ("acme", "northwind")}
    gateway, _ = await asyncio.gather(
        shared_stack.gateway(f"--keys={file}", "--transcript-ttl=600"),
        shared_stack.worker("parrot", "--slots=16"),
    )
    return gateway, keys


@pytest.fixture
async def open_call(fleet):
    """A function that opens a call for the rest of the test, and returns the call's id."""
    gateway, keys = fleet
    async with AsyncExitStack() as calls:

        async def open_call(tenant="acme", **metadata):
            call = connect(gateway.url, model="parrot", api_key=keys[tenant], metadata=metadata)
            return (await calls.enter_async_context(call)).session.id

        yield open_call


def row(page, session):
    return page.locator(f'#sessions tr[data-key="{session}"]')


async def test_a_search_finds_a_call_and_shows_it(page, fleet, open_call, shared_store):
    others = [await open_call() for _ in range(9)]
    wanted = await open_call("northwind", customer="Ada Lovelace")
    await page.goto(fleet[0].admin)
    search, rows = page.get_by_label("Search"), page.locator("#sessions tr")

    async def check_finds(text):
        await search.fill("no such call")
        await expect(rows).to_have_text(["No sessions match"])
        await search.fill(text)
        await expect(row(page, wanted)).to_be_in_viewport()
        assert await rows.count() == 1

    await expect(rows).to_have_count(8)
    await button(page, "Next page").click()
    listed_id = await row(page, wanted).get_by_role("button").inner_text()
    for text in (listed_id, "thwin", "lovel"):
        await check_finds(text)
    await shared_store.end(wanted, "operator_close")
    for text in ("customer=Ada", f" {wanted} "):
        await check_finds(text)
    await expect(page.locator("#detail").get_by_text("Ended: an operator")).to_be_in_viewport()
    await expect(search).to_be_focused()

    # A search pages through the live sessions and then the ended ones, and repeats none.
    found, after = [], None
    while not found or after:
        anything = directory.Filter(search="sess_")
        sessions, after = await directory.find(shared_store, anything, after=after, limit=3)
        found += [session.id for session in sessions]
    assert (sorted(found[:9]), found[9]) == (sorted(others), wanted)
    assert len(found) == len(set(found))


async def test_the_focus_stays_on_its_session_when_a_row_above_ends(
    page, fleet, open_call, shared_store
):
    first, second, _ = sorted([await open_call() for _ in range(3)])
    await page.goto(fleet[0].admin)
    await row(page, second).get_by_role("button").focus()
    await shared_store.end(first, "operator_close")
    await row(page, first).wait_for(state="detached")
    await expect(row(page, second).get_by_role("button")).to_be_focused()
    await shared_store.end(second, "operator_close")
    await expect(page.locator("#session-list")).to_be_focused()


async def test_the_panel_is_dismissed_ends_a_call_and_confirms_a_purge(
    page, fleet, open_call, shared_store
):
    session = await open_call(name=MARKUP)
    panel, dialog = page.locator("#detail"), page.get_by_role("dialog")
    opener = row(page, session).get_by_role("button")
    await page.goto(fleet[0].admin)
    for dismiss in (button(page, "Dismiss the session panel").click, lambda: panel.press("Escape")):
        await opener.press("Enter")
        await expect(panel).to_be_focused()
        await dismiss()
        await expect(panel).to_be_hidden()
        await expect(opener).to_be_focused()
    assert (await shared_store.lease(session)).state == "active"
    await opener.click()
    await button(panel, "End call").click()
    await button(dialog, "End call").click()
    await button(panel, "Purge").click()
    await expect(dialog).to_contain_text("cannot be undone")
    await expect(panel).to_contain_text(MARKUP)
    await button(dialog, "Purge").click()
    await page.get_by_text(f"Purged {session}").wait_for()
    await expect(panel).to_contain_text("Its content has been purged")
    await expect(panel).not_to_contain_text(MARKUP)


async def test_the_panel_shows_a_calls_words_and_timings_until_they_are_purged(
    page, fleet, shared_store
):
    gateway, keys = fleet
    async with connect(gateway.url, model="parrot", api_key=keys["acme"]) as call:
        await call.send_text(MARKUP)
        async for event in call:
            if isinstance(event, events.ResponseDone):
                break
    await page.goto(gateway.admin)
    await page.get_by_label("Search").fill(call.session.id)
    transcript = page.get_by_label("Kept transcript")
    await expect(transcript.locator(".caller p")).to_have_text(MARKUP)
    await expect(transcript.locator(".model")).to_have_count(1)
    headings = await page.locator("#turn-headings th").all_text_contents()
    first_token = page.locator("#turns td").nth(headings.index("First token"))
    await expect(first_token).to_have_text(re.compile(r"\d m?s"))
    await shared_store.purge(call.session.id, "operator_close")
    await expect(transcript).to_contain_text("No transcript is kept")


async def test_the_page_is_usable_on_a_phone(page, fleet, open_call):
    session = await open_call(customer="Ada Lovelace", note="x" * 200)
    await page.set_viewport_size({"width": 390, "height": 844})
    await page.goto(fleet[0].admin)
    await row(page, session).click()
    await expect(button(page, "End call")).to_be_in_viewport(ratio=1)
    assert (await row(page, session).locator(".metadata").bounding_box())["width"] > 300
    for name in ("Drain gateway-1", "Drain worker-1", "End call", "Call"):
        assert (await button(page, name).bounding_box())["height"] >= 44
    overflowing = """[...document.querySelectorAll("html, section, .scroll")]
        .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.innerText)"""
    assert await page.evaluate(overflowing) == []
    await page.evaluate(ADD_A_PILL_OF_EACH_COLOUR)
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        assert await page.evaluate(LOWEST_CONTRAST) >= 4.5


async def test_the_drain_dialog_says_which_calls_will_end(page, fleet, open_call):
    gateway, keys = fleet
    await open_call()
    plain_client = f"{gateway.url}/v1/realtime?model=parrot&api_key={keys['acme']}"
    async with aiohttp.ClientSession() as http, http.ws_connect(plain_client):
        await page.goto(gateway.admin)
        warnings = page.get_by_role("dialog").locator(".warning")
        await button(page, "Drain worker-1").click()
        await expect(warnings).to_contain_text(["last serving worker", "a slot for 2 calls"])
        await page.keyboard.press("Escape")
        await button(page, "Drain gateway-1").click()
        await expect(warnings).to_contain_text(
            [
                "last serving gateway",
                "1 call will be disconnected now",
                "1 call cannot resume",
                "the console will stop",
            ]
        )
        await button(page, "Cancel").click()
        await expect(button(page, "Drain gateway-1")).to_be_focused()
