"""Who may open and continue a phone call, and what a bad stream is told."""

import json

import aiohttp
import pytest

from gateway.auth.keys import add_key
from gateway.phone.providers import Plivo, decode_message
from tests.gateway.phone.test_calls import recorded, session_of
from tests.support import phones
from tests.support.adapters import Puppet
from tests.support.phones import PROVIDERS, phoning, sound, words
from tests.support.waiting import lease_where, until


async def no_session_exists(store):
    return not await store.command("KEYS", "*:session:*")


async def mint(site, url, key, **request):
    return (await site.rest(url, "/v1/realtime/client_secrets", key, json=request))[1]["value"]


async def test_bad_streams_are_refused_with_their_cause_and_leave_no_session(site, store, tmp_path):
    key = add_key(keys := tmp_path / "keys.toml", "acme")
    url = await site.serving(Puppet(), keys=keys, handshake_timeout=1)

    async def refusal(provider, *messages):
        async with site.http.ws_connect(f"{url}/v1/phone/{provider}") as socket:
            for message in messages:
                await socket.send_str(message if isinstance(message, str) else json.dumps(message))
            closing = await socket.receive()
        assert closing.data == 1008
        return closing.extra

    for name, kind in PROVIDERS.items():
        wire, good = kind(), {"model": "test", "api_key": key}
        for parameters, cause in (
            (good | {"api_key": "wrong"}, "invalid_api_key: The API key is wrong"),
            (good | {"api_key": "ek_wrong"}, "invalid_api_key: The client secret is wrong"),
            ({"model": "test"}, "invalid_api_key: Send an API key"),
            (good | {"model": "other"}, "model_not_found"),
            (good | {"note": "x" * 513}, "bad_event: Metadata has at most"),
        ):
            assert (await refusal(name, *wire.opening("call", parameters))).startswith(cause)
        assert "did not begin with `start`" in await refusal(name, wire.media(""))
        assert f"Not a stream of {name}" in await refusal(name, "not JSON")
        assert f"Not a stream of {name}" in await refusal(name, {"event": "start", "start": {}})
        wire.encoding = "G722"
        cause = await refusal(name, *wire.opening("call", good))
        assert cause.startswith("unsupported_audio_format: Got 'G722'")
    assert (await refusal("twilio", {"event": "connected"})).startswith("config_timeout")
    with pytest.raises(aiohttp.WSServerHandshakeError) as raised:
        await site.http.ws_connect(f"{url}/v1/phone/plivo?api_key=wrong")
    assert raised.value.status == 401
    assert await no_session_exists(store)


async def test_a_call_that_gets_no_slot_is_told_to_try_later_and_may_dial_again(site, store):
    await site.worker(Puppet(), slots=1)
    url = (await site.gateway(queue=0.2)).url
    holder = await site.ga(url)
    async with phoning() as phone:
        await phone.dial(url)
        code, reason = await phone.closed()
        assert (code, reason.partition(":")[0]) == (1013, "resource_exhausted")
        await holder.socket.close()
        await phone.dial((await site.gateway()).url)
        await recorded(store)


async def test_only_the_tenants_key_or_the_opening_secret_continues_a_call(site, store, tmp_path):
    key, stranger = (add_key(tmp_path / "keys.toml", tenant) for tenant in ("acme", "other"))
    url = await site.serving(Puppet(), keys=tmp_path / "keys.toml")
    secret, another = await mint(site, url, key), await mint(site, url, key)
    async with phoning(api_key=secret, copy=f"Bearer {secret}") as phone:
        await phone.dial(url)
        lease = await session_of(store)
        await until(lambda: _has_records(store, 2))
        assert secret not in lease.session

        async def dial_with(credential):
            phone.drop()
            phone.parameters = {"model": "test", "api_key": credential}
            await phone.dial(url)

        await dial_with(another)
        assert await phone.closed() == (1008, "forbidden: This client secret did not open the call")
        # A call may last longer than its secret.
        await store.command("UNLINK", *await store.command("KEYS", "*:secret:*"))
        await dial_with(secret)
        await lease_where(store, lease.id, generation=2, state="active")
        await dial_with(key)
        await lease_where(store, lease.id, generation=3, state="active")
        await dial_with(stranger)
        await until(lambda: _has_records(store, 3))
        assert (await store.lease(lease.id)).generation == 3
    await store.end(lease.id, "test_over")


async def _has_records(store, count):
    return len(await store.command("KEYS", "*:phone:*")) == count


async def test_parameters_cannot_add_to_a_secrets_locked_metadata(site, store):
    url = await site.serving(Puppet())
    secret = await mint(site, url, None, session={"metadata": {"customer": "a1"}})
    async with phoning(api_key=secret, customer="b2", approved="yes") as phone:
        await phone.dial(url)
        metadata = json.loads((await session_of(store)).session)["metadata"]
    assert metadata == {"customer": "a1", "provider": "twilio", "provider_call_id": phone.call}


async def test_a_bad_message_in_mid_call_does_not_end_the_call(site):
    url = await site.serving(puppet := Puppet())
    async with phoning("telnyx") as phone:
        stream = await phone.dial(url)
        for text in ("{", "[]", '{"event": "new"}', '{"event": "error", "payload": {"code": 1}}'):
            await stream.socket.send_str(text)
        for message in (stream.wire.media("%"), stream.wire.key("12"), stream.wire.played("x")):
            await stream.send(message)
        await stream.send(stream.wire.played("99999999"))
        puppet.play(*(answer := words("fine")), None)
        await phone.press("#")
        await until(lambda: stream.heard == sound(answer))


@pytest.mark.parametrize("headers", ["a=1;b=2", "a=1, b=2", '{"a": "1", "b": "2"}'])
def test_each_documented_form_of_plivos_extra_headers_is_read(headers):
    (start,) = phones.Plivo().opening("call", {})
    message = decode_message(json.dumps(start | {"extra_headers": headers}))
    assert Plivo(message).start.parameters == {"a": "1", "b": "2"}
