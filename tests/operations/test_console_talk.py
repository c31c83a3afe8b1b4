"""The console's Talk panel, on one gateway that needs a key and one worker with a single slot."""

import asyncio
from typing import NamedTuple

import pytest
from playwright.async_api import expect

from gateway.auth.keys import add_key
from stayline import connect
from tests.operations.browser import AudioRecorder, browsing, button, dial, hang_up, say
from tests.operations.compose import needs
from tests.support.waiting import until

pytestmark = [needs("chromium"), pytest.mark.slow]

LOGIN = {"username": "", "password": "sesame"}
MAX_EVENT_SIZE = 400_000
# Keeps the microphone's tracks, so that a test can see whether any is still recording.
WATCH_TRACKS = """() => {
  const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  window.tracks = [];
  navigator.mediaDevices.getUserMedia = async (wanted) => {
    const stream = await open(wanted);
    window.tracks.push(...stream.getTracks());
    return stream;
  };
}"""


class Gateway(NamedTuple):
    admin: str
    url: str
    key: str


@pytest.fixture(scope="module")
async def gateway(shared_stack, tmp_path_factory):
    key = add_key(keys := tmp_path_factory.mktemp("keys") / "keys.toml", "acme")
    flags = ["--admin-token=sesame", f"--max-event-size={MAX_EVENT_SIZE}", "--queue-timeout=60"]
    node, _ = await asyncio.gather(
        shared_stack.gateway(f"--keys={keys}", *flags),
        shared_stack.worker("parrot", "--vad=light", "--slots=1"),
    )
    return Gateway(node.admin, node.url, key)


@pytest.fixture
async def console(browser, gateway, shared_store):
    """The page, with the key entered. Afterwards, ends its call to free the only slot."""
    async with browsing(browser, http_credentials=LOGIN) as page:
        await page.goto(gateway.admin)
        await page.get_by_label("API key").fill(gateway.key)
        yield page
    for session in await live_ids(shared_store):
        await shared_store.end(session, "operator_close")


async def live_ids(store):
    return [lease.id async for lease in store.sessions()]


async def test_a_muted_microphone_sends_nothing_after_a_double_click(console):
    recorder, microphone = AudioRecorder(console), button(console, "Microphone")
    await console.evaluate(WATCH_TRACKS)
    await dial(console, "parrot")
    await microphone.dblclick()
    await until(lambda: len(recorder.sent) > 3)
    # Off, on, off and on again, faster than the browser can open the microphone.
    await microphone.evaluate("(button) => [1, 2, 3, 4].forEach(() => button.click())")
    await until(lambda: console.evaluate("tracks.length === 3"))
    await expect(microphone).to_have_attribute("aria-pressed", "true")
    await microphone.click()
    assert await console.evaluate("tracks.map((track) => track.readyState)") == ["ended"] * 3
    await say(console, "muted")
    await console.locator(".bubble.model").get_by_text("muted").wait_for()
    await hang_up(console)
    since_muted = recorder.sent_types[recorder.sent_types.index("conversation.item.create") :]
    assert "input_audio_buffer.append" not in since_muted


async def test_a_double_click_on_call_or_hang_up_is_one_action(console, shared_store):
    sockets = []
    console.on("websocket", lambda socket: sockets.append(socket))
    await button(console, "Call").dblclick()
    await say(console, "hello")
    await console.locator(".bubble.model").get_by_text("hello").wait_for()
    await button(console, "Hang up").click()
    await console.get_by_text("You hung up").wait_for()
    # The second click arrives after the call has ended, when the button says "Call" again.
    await expect(button(console, "Call")).to_be_enabled()
    await console.mouse.down(click_count=2)
    await console.mouse.up(click_count=2)
    assert await console.locator("#call").inner_text() == "Call"
    assert await console.locator(".bubble").count() == 2
    assert (len(sockets), await live_ids(shared_store)) == (1, [])


async def test_a_refused_key_is_named_and_never_shown(console, gateway):
    for key, cause in (
        (" ", "Enter an API key"),
        (f"{gateway.key}x", "The API key is wrong or has been revoked"),
        (f"“{gateway.key}”", "The API key contains a space or another character"),
    ):
        await console.get_by_label("API key").fill(key)
        await button(console, "Call").click()
        await expect(console.locator(".notice.bad")).to_contain_text(cause)
        assert gateway.key not in await console.content()


async def test_a_key_works_with_a_bearer_prefix_and_spaces(console, gateway):
    await console.get_by_label("API key").fill(f" Bearer {gateway.key} ")
    await dial(console, "parrot")
    assert gateway.key not in await console.content()


async def test_a_wrong_admin_token_is_named(console, gateway, browser):
    await console.set_extra_http_headers({"Authorization": "Bearer old"})
    await expect(console.get_by_role("alert")).to_contain_text("The admin token is wrong")
    async with browsing(browser, http_credentials={"username": "", "password": "old"}) as page:
        reply = await page.goto(gateway.admin)
        assert reply.status == 401
        await expect(page.locator("body")).to_contain_text("The admin token is wrong")


async def test_a_message_over_a_size_limit_is_an_error(console):
    await dial(console, "parrot")
    await say(console, "x" * MAX_EVENT_SIZE)
    await console.get_by_text("Not sent. The message is too long").wait_for()
    assert await console.locator(".bubble").count() == 0
    assert len(await console.get_by_label("Message").input_value()) == MAX_EVENT_SIZE
    # This fits in an event, but the worker refuses it as an item. JSON doubles each quote.
    await say(console, '"' * 140_000)
    await expect(console.locator(".bubble.failed small").last).to_contain_text("Not sent")
    await say(console, "short")
    await expect(console.locator(".bubble.model p")).to_have_text(["short"])


async def test_a_call_that_waits_for_a_slot_says_so_and_can_be_cancelled(
    console, gateway, shared_store
):
    async def has_calls(count):
        return len(await live_ids(shared_store)) == count

    async with connect(gateway.url, model="parrot", api_key=gateway.key):
        await button(console, "Call").click()
        await expect(console.locator("#call-state")).to_have_text("waiting for a slot")
        await until(lambda: has_calls(2))
        await button(console, "Cancel").click()
        await console.get_by_text("You cancelled the call").wait_for()
        await until(lambda: has_calls(1))
        await button(console, "Call").click()
        await console.get_by_text("Every slot of parrot is in use").wait_for()
    await expect(console.locator("#call-state")).to_have_text("connected")


async def test_a_call_by_keyboard_keeps_the_focus_and_ends_in_words(console, shared_store):
    await button(console, "Call").press("Enter")
    await expect(button(console, "Hang up")).to_be_focused()
    await say(console, "hello")
    await expect(console.get_by_role("log", name="Transcript")).to_contain_text("model:hello")
    await shared_store.end(*await live_ids(shared_store), "operator_close")
    await console.get_by_text("The call has ended: an operator ended it").wait_for()
    await expect(button(console, "Call")).to_be_focused()
