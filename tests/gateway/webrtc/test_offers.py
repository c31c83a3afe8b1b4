"""What an offer must have, whom the gateway contacts, and which ports it uses."""

import re
import socket

import pytest
from msgspec.structs import replace

from gateway.auth.keys import add_key
from tests.gateway.webrtc.browser import LOOPBACK, browsing, calls_url
from tests.support.adapters import Puppet
from tests.support.command import stayline
from tests.support.waiting import lease_where, until
from tests.support.wire import bearer


def udp_socket():
    (opened := socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", 0))
    return opened


def with_one_port():
    with udp_socket() as unused:
        port = unused.getsockname()[1]
    return replace(LOOPBACK, ports=range(port, port + 1))


async def post(site, url, body, key=None, model="test", **headers):
    async with site.http.post(
        calls_url(url), params={"model": model}, data=body, headers=bearer(key) | headers
    ) as response:
        assert response.headers["Access-Control-Allow-Origin"] == "*"
        if response.status == 201:
            site.session_ids.add(session_id := response.headers["Location"].rpartition("/")[2])
            return 201, session_id, await response.text()
        error = (await response.json())["error"]
        return response.status, error["code"], error["message"]


async def test_bad_offers_are_refused_and_leave_no_session_and_no_port(site, store, tmp_path):
    key = add_key(keys := tmp_path / "keys.toml", "acme")
    url = await site.serving(Puppet(), webrtc=with_one_port(), keys=keys)
    async with browsing(site) as browser:
        sdp = await browser.offer()
    for body, code, cause in (
        (b"", "invalid_offer", "no media"),
        (b"\xff\xfe", "invalid_offer", "not SDP"),
        ('{"sdp": "v=0"}', "invalid_offer", "cannot be used"),
        (sdp + "a=x\r\n" * 8000, "invalid_offer", "32 KiB"),
        (sdp.replace("opus", "speex"), "unsupported_audio_format", "Opus"),
        (sdp.replace("m=audio", "m=video"), "invalid_offer", "video"),
        (re.sub("a=group.*\n", "", sdp), "invalid_offer", "BUNDLE"),
        (re.sub("a=ice-pwd.*\n", "", sdp), "invalid_offer", "ICE"),
        (re.sub("a=fingerprint.*\n", "", sdp), "invalid_offer", "fingerprint"),
    ):
        status, got, message = await post(site, url, body, key)
        assert (status, got, cause in message) == (400, code, True), message
    multipart = {"Content-Type": "multipart/form-data; boundary=b"}
    assert (await post(site, url, sdp, key, **multipart))[:2] == (400, "bad_request")
    assert (await post(site, url, sdp, "wrong"))[:2] == (401, "invalid_api_key")
    assert (await post(site, url, sdp, key, "other"))[:2] == (404, "model_not_found")
    without = (await site.gateway()).url
    assert (await post(site, without, sdp))[:2] == (400, "webrtc_disabled")
    assert not await store.command("KEYS", "*:session:*")
    assert (await post(site, url, sdp, key))[0] == 201


async def test_a_caller_that_never_connects_frees_its_session_and_its_port(site, store):
    address = with_one_port()
    url = await site.serving(Puppet(), webrtc=address, handshake_timeout=1)
    with udp_socket() as bystander:
        async with browsing(site) as browser:
            named = f" 127.0.0.1 {bystander.getsockname()[1]} typ host"
            sdp = re.sub(r" 127.0.0.1 \d+ typ host", named, await browser.offer())
        assert named in sdp
        _, session_id, answer = await post(site, url, sdp)
        candidates = set(re.findall(r"a=candidate:\S+ 1 udp \d+ (\S+) (\d+) typ (\w+)", answer))
        assert candidates == {("127.0.0.1", str(address.ports[0]), "host")}
        assert (await post(site, url, sdp))[:2] == (503, "gateway_overloaded")
        await lease_where(store, session_id, reason="abandoned")
        # The gateway sends nothing to an address only because an offer names it.
        with pytest.raises(BlockingIOError):
            bystander.recv(2048, socket.MSG_DONTWAIT)

    async def is_accepted():
        return (await post(site, url, sdp))[0] == 201

    await until(is_accepted)


async def test_a_preflight_needs_no_key_but_a_foreign_page_does(site):
    url = await site.serving(Puppet(), webrtc=LOOPBACK)
    asked = "authorization,content-type,x-openai-agents-sdk"
    headers = {"Origin": "https://app.example", "Access-Control-Request-Headers": asked}
    async with site.http.options(calls_url(url), headers=headers) as response:
        assert (response.status, response.headers["Access-Control-Allow-Headers"]) == (204, asked)
    assert (await post(site, url, "", Origin=headers["Origin"]))[:2] == (403, "forbidden")


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--webrtc-host=0.0.0.0", "not an IP address that callers can send to"),
        ("--webrtc-ports=9-1", "not a range of ports"),
    ],
)
async def test_a_bad_flag_is_named(flag, cause):
    assert cause in (await stayline("gateway", "--redis=unused", flag)).failure()
