"""A client may send and receive audio as MessagePack, in binary frames."""

import aiohttp
import msgspec
import pytest

from gateway.session.rate_limit import SPACED_EVENT, RateLimit
from tests.support.waiting import until
from tests.support.wire import DELTA, SAME_FORMATS
from workers.adapters.echo import Echo

APPEND = "input_audio_buffer.append"


async def open_binary(site, **settings):
    url = await site.serving(Echo(), **settings)
    wire = await site.dial(url, "test", query={"binary_audio": "1"})
    await wire.send("session.update", session=SAME_FORMATS)
    assert (await wire.until("session.created"))["binary_audio"] is True
    return wire


async def send(wire, **event):
    await wire.socket.send_bytes(msgspec.msgpack.encode(event))


async def test_audio_goes_both_ways_in_binary_frames(site):
    wire = await open_binary(site)
    await send(wire, type=APPEND, audio=b"\xff\xfe", client_event_seq=1)
    await wire.until("response.speak")
    while (message := await wire.socket.receive()).type is not aiohttp.WSMsgType.BINARY:
        assert "input_ack" in message.data
    delta = msgspec.msgpack.decode(message.data)
    assert (delta["type"], delta["delta"]) == (DELTA, b"\xff\xfe")
    assert delta["server_event_seq"] == wire.cursor + 1


@pytest.mark.parametrize(
    ("event", "code"),
    [
        ({"type": APPEND, "audio": 7}, "bad_event"),
        ({"type": "response.create"}, "bad_event"),
        ({"type": APPEND, "audio": bytes(70_000)}, "event_too_large"),
    ],
)
async def test_a_rejected_binary_event_uses_up_its_number(site, event, code):
    wire = await open_binary(site, max_event_size=2**16)
    await send(wire, **event, client_event_seq=1)
    assert (await wire.error())["code"] == code
    await wire.send("turn.signal", event="ping", client_event_seq=2)
    await wire.until("turn.event")


async def test_an_event_without_a_type_is_not_taken_for_audio(site):
    wire = await open_binary(site)
    await wire.socket.send_json({"audio": "YWE="})
    assert (await wire.error())["code"] == "bad_event"


async def test_a_sample_rate_that_messagepack_cannot_hold_costs_one_append(site):
    wire = await open_binary(site)
    await wire.append(b"aa", sample_rate_hz=2**70)
    assert (await wire.error())["code"] == "unsupported_audio_format"
    await wire.settle()


async def test_large_binary_frames_are_spaced_out_like_json(site, monkeypatch):
    spaced, space_out = [], RateLimit.space_out
    monkeypatch.setattr(RateLimit, "space_out", lambda *a: spaced.append(a[1]) or space_out(*a))
    wire = await open_binary(site)
    for size in (2, SPACED_EVENT + 2):
        await send(wire, type=APPEND, audio=bytes(size))
    await until(lambda: spaced)
    assert [size > SPACED_EVENT for size in spaced] == [True]
