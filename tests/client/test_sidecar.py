"""The sidecar keeps a stock client's call, and passes everything else through."""

import asyncio
import base64
import json
import signal
from contextlib import AsyncExitStack

import openai
import pytest

import stayline
from broker import Attachment
from gateway.auth.keys import add_key
from stayline import FunctionCall, Text
from stayline_cli.local.child import Child
from stayline_cli.local.redis import free_port
from stayline_cli.local.stack import STAYLINE
from tests.support import command
from tests.support.adapters import Puppet
from tests.support.calls import ask
from tests.support.proxy import proxied
from tests.support.sound import noise
from tests.support.waiting import lease_where, until
from tests.support.wire import DELTA
from workers.adapters.echo import Echo

NO_DETECTION = {"input": {"turn_detection": None}}


def url_of(sidecar):
    return f"ws://{sidecar.address}"


async def test_the_openai_sdk_loses_and_repeats_nothing_when_its_gateways_are_killed(stack, store):
    *gateways, _ = await asyncio.gather(*(stack.gateway() for _ in range(3)), stack.worker("echo"))
    frames, heard, types = [noise(960, seed) for seed in range(300)], [], []

    async def speak(connection):
        for index, frame in enumerate(frames):
            if index in (100, 200):
                await until(lambda index=index: len(heard) > index - 50)
                # Input that a stopped gateway has not read is lost with it.
                gateways[index // 100 - 1].process.signal(signal.SIGSTOP)
            if index in (120, 220):
                await gateways[index // 100 - 1].process.kill()
            await connection.input_audio_buffer.append(audio=base64.b64encode(frame).decode())
        await connection.input_audio_buffer.commit()

    async with stayline.sidecar([gateway.url for gateway in gateways]) as sidecar:
        client = openai.AsyncOpenAI(base_url=sidecar.base_url, api_key="unused")
        async with client.realtime.connect(model="echo") as connection:
            session_id = (await connection.recv()).session.id
            await connection.session.update(session={"type": "realtime", "audio": NO_DETECTION})
            speaking = asyncio.create_task(speak(connection))
            while (event := await connection.recv()).type != "response.done":
                types.append(event.type)
                heard += [base64.b64decode(event.delta)] if event.type == DELTA else []
            await speaking
    assert heard == frames
    assert not {"error", "session.resumed", "session.input_ack"} & set(types)
    lease = await store.lease(session_id)
    assert (lease.reason, lease.generation) == ("client_close", 4)


async def test_keys_rest_routes_and_refusals_pass_through(site, tmp_path):
    key = add_key(keys := tmp_path / "keys.toml", "acme")
    gateway = await site.serving(Puppet(), keys=keys)
    async with stayline.sidecar([f"ws://127.0.0.1:{free_port()}", gateway]) as sidecar:
        url = url_of(sidecar)
        for refused in (
            {"key": "wrong"},
            {"key": key, "model": "no"},
            {"key": key, "call_id": "x"},
        ):
            direct, passed = [await site.refusal(each, **refused) for each in (gateway, url)]
            assert passed[:2] == direct[:2]
            assert passed.headers.get("WWW-Authenticate") == direct.headers.get("WWW-Authenticate")
        assert await site.rest(url, "/v1/models", "no") == await site.rest(
            gateway, "/v1/models", "no"
        )
        client = openai.AsyncOpenAI(base_url=sidecar.base_url, api_key=key, max_retries=0)
        assert [model.id async for model in client.models.list()] == ["test"]
        session = {"type": "realtime", "instructions": "Be brief."}
        secret = await client.realtime.client_secrets.create(session=session)
        call = await site.ga(url, protocols=["realtime", f"openai-insecure-api-key.{secret.value}"])
        assert (call.socket.protocol, call.seen[0]["session"]["instructions"]) == (
            "realtime",
            "Be brief.",
        )
        await client.realtime.calls.hangup(call.session_id)
        await call.until("conversation.created")
        closing = await call.socket.receive()
        assert (closing.data, closing.extra) == (1000, "backend_hangup")
        assert (await site.refusal(url, key, duplex="1")).error["code"] == "unsupported_dialect"
        assert (await site.refusal(url, key, {"Host": "rebound.example"})).status == 403


async def test_a_backend_keeps_its_socket_and_its_command_takes_effect_once(site):
    gateway = await site.serving(puppet := Puppet())
    call = await site.ga(gateway)
    await call.settle()
    async with proxied(gateway) as proxy, stayline.sidecar(proxy.url) as sidecar:
        backend = await site.backend(url_of(sidecar), call)
        proxy.stall()
        await backend.say("From the backend")
        puppet.play(FunctionCall("book", "{}"), None)
        proxy.cut()
        await backend.until("response.function_call_arguments.done")
        await backend.socket.close()
        await sidecar.wait_idle()
    assert [item.text for item in puppet.told["respond"][0].history] == ["From the backend"]
    assert backend.numbers == sorted(set(backend.numbers))
    await call.settle()


async def test_a_drain_moves_a_sidecars_call_at_once(site, store):
    await site.worker(Echo())
    first, second = await site.gateway(), await site.gateway()
    async with stayline.sidecar([first.url, second.url]) as sidecar:
        call = await site.ga(url_of(sidecar))
        first.service.drain()
        await first.gone.wait()
        await call.settle()
        # The sidecar tries the first gateway for every other call.
        await site.ga(url_of(sidecar)), await site.ga(url_of(sidecar))
    closing = await call.socket.receive()
    assert (closing.data, closing.extra) == (1001, "sidecar_stopped")
    assert (await store.lease(call.session_id)).reason == "client_close"


async def test_a_hang_up_while_the_gateway_is_away_still_ends_the_session(site, store):
    gateway = await site.serving(Puppet())
    async with proxied(gateway) as proxy, stayline.sidecar(proxy.url) as sidecar:
        call = await site.ga(url_of(sidecar))
        proxy.refusing = True
        proxy.cut()
        await lease_where(store, call.session_id, state="detached")
        call.drop()
        proxy.refusing = False
        await lease_where(store, call.session_id, reason="client_close")


async def test_a_frozen_gateway_is_passed_over_for_an_open_and_for_a_resume(stack, site, store):
    first, second, _ = await asyncio.gather(stack.gateway(), stack.gateway(), stack.worker("echo"))
    async with stayline.sidecar([first.url, second.url], link_timeout=1) as sidecar:
        calls = [await site.ga(url_of(sidecar), model="echo") for _ in range(2)]
        first.process.signal(signal.SIGSTOP)
        calls.append(await site.ga(url_of(sidecar), model="echo"))
        await calls[0].settle()
        await first.process.kill()
        for call in calls:
            await call.settle()


async def test_bad_events_get_errors_and_the_call_goes_on(site):
    gateway = await site.serving(Puppet(), max_event_size=2**16)
    async with stayline.sidecar(gateway) as sidecar:
        call = await site.ga(url_of(sidecar))
        await call.until("conversation.created")
        for text, code in (
            ("not JSON", "invalid_json"),
            ("{}", "bad_event"),
            ('  {"type": "nonsense"}', "unknown_event"),
            ('{"type": "response.create", "client_event_seq": 1}', "bad_event"),
            ('{"type": "response.create", "client_event_seq": null}', "bad_event"),
            (json.dumps({"type": "response.create", "x": "x" * 2**16}), "event_too_large"),
            (json.dumps({"type": "response.create", "x": "x" * 2**18}), "event_too_large"),
        ):
            await call.socket.send_str(text)
            assert (await call.error())["code"] == code
        await call.socket.send_bytes(b"audio")
        assert (await call.error())["code"] == "bad_event"
        call.speaks_ga = False
        await call.send("session.heartbeat")
        await call.until("session.heartbeat_ack")
        await call.update()


async def test_the_app_is_told_when_no_gateway_answers(site):
    gateway = await site.serving(Puppet())
    async with (
        proxied(gateway) as proxy,
        stayline.sidecar(proxy.url, resume_timeout=0.2) as sidecar,
    ):
        call = await site.ga(url_of(sidecar))
        proxy.refusing = True
        proxy.cut()
        assert "Could not resume" in (await call.error())["message"]
        assert await call.closed() == 1011
        status, error, _ = await site.refusal(url_of(sidecar))
        assert (status, error["code"]) == (503, "connection_failed")
        assert (await site.rest(url_of(sidecar), "/v1/models"))[0] == 503


async def test_the_command_serves_its_calls_after_sigterm(site):
    gateway = await site.serving(Puppet())
    flags = [f"--gateway={gateway}", "--port=0", "--log-format=json"]
    child = await Child.start("sidecar", [*STAYLINE, "sidecar", *flags])
    try:
        address = json.loads(await child.line_with("started"))["url"].split("/")[2]
        call = await site.ga(f"ws://{address}")
        child.signal(signal.SIGTERM)
        await child.line_with("draining")
        await call.settle()
        in_use = await command.stayline("sidecar", flags[0], f"--port={address.split(':')[1]}")
        assert "Address already in use" in in_use.failure()
        await call.socket.close()
        assert await child.wait() == 0
    finally:
        await child.kill()


@pytest.mark.parametrize("gateways", [[], "localhost:8080"])
async def test_a_bad_url_is_named(gateways):
    with pytest.raises(stayline.StaylineError, match="gateway's URL"):
        await stayline.sidecar(gateways).__aenter__()


async def test_a_call_that_the_app_gives_up_while_it_is_queued_is_ended(site, store):
    await site.worker(Puppet(), slots=1)
    await site.ga(url := (await site.gateway()).url)

    async def queued():
        return [lease async for lease in store.sessions() if lease.state == "queued"]

    async with stayline.sidecar(url) as sidecar:
        dialling = asyncio.create_task(site.ga(url_of(sidecar)))
        (lease,) = await until(queued)
        dialling.cancel()
        await lease_where(store, lease.id, reason="abandoned")


async def test_a_gateway_url_with_a_password_is_refused():
    with pytest.raises(stayline.StaylineError, match="user name or password"):
        async with stayline.sidecar("ws://user:secret@127.0.0.1:1"):
            pass


@pytest.mark.parametrize("client", ["sidecar", "own"])
async def test_a_resume_that_arrives_after_it_was_given_up_does_not_end_the_call(
    site, store, proxy, monkeypatch, client
):
    # The late resume must arrive before the next socket has invalidated the old token.
    monkeypatch.setattr(Attachment, "retire_old_token", lambda self: None)
    await site.worker(puppet := Puppet())
    puppet.play(Text("Yes"), None)
    slow, good = await site.gateway(redis=proxy.url), await site.gateway()
    async with proxied(good.url) as entrance, AsyncExitStack() as resources:
        urls, enter = [entrance.url, slow.url], resources.enter_async_context
        if client == "own":
            call = await enter(stayline.connect(urls, model="test", link_timeout=0.4))
        else:
            call = await site.ga(url_of(await enter(stayline.sidecar(urls, link_timeout=0.4))))
            await call.until("conversation.created")
        (lease,) = [lease async for lease in store.sessions()]
        proxy.stall()
        entrance.cut()
        await lease_where(store, lease.id, generation=2)
        proxy.flow()
        await lease_where(store, lease.id, generation=4, state="active")
        if client == "own":
            assert await ask(call, "Still there?") == "Yes"
        else:
            await call.say("Still there?")
            await call.until("response.done")
            assert not call.all("session.replaced")
