"""A phone call from each provider: audio, interruptions, keys, hang-ups and dialling again."""

import json

import pytest

from broker.admin.drain_preview import preview_drain
from broker.schema.keys import process_name
from tests.support.adapters import Puppet
from tests.support.phones import PHONE, PROVIDERS, overlap, phoning, sound, words
from tests.support.sound import sentence
from tests.support.waiting import lease_where, until

each_provider = pytest.mark.parametrize("provider", PROVIDERS)
STORY = words(*(f"w{index}" for index in range(150)))
SPEECH = sentence(PHONE, silence=0)[: PHONE.byte_count(1.2)]


async def session_of(store):
    async def started():
        return [lease async for lease in store.sessions() if lease.session]

    (lease,) = await until(started)
    return lease


async def recorded(store):
    await until(lambda: store.command("KEYS", "*:phone:*"))


@each_provider
async def test_a_barge_in_clears_the_line_and_history_holds_what_was_heard(site, store, provider):
    url = await site.serving(puppet := Puppet())
    async with phoning(provider, customer="a1", api_key="unused") as phone:
        stream = await phone.dial(url, campaign="spring")
        puppet.play(*STORY, None)
        phone.unsaid += SPEECH
        await until(lambda: len(stream.heard) > PHONE.byte_count(0.4))
        phone.unsaid += SPEECH
        await until(lambda: stream.clears)
        heard = bytes(stream.heard)
        puppet.play(*(reply := words("yes")), None)
        await until(lambda: stream.heard == heard + sound(reply))
        lease = await session_of(store)
    assert sound(STORY).startswith(heard)
    _, answer, question = puppet.told["respond"][1].history
    assert question.audio.seconds > 1
    assert 400 <= answer.played_ms <= PHONE.seconds(len(heard)) * 1000
    assert answer.text.split() == [f"w{index}" for index in range(len(answer.text.split()))]
    assert abs(len(answer.text.split()) - answer.played_ms / 200) < 1
    numbers = {"from": "+15550100", "to": "+15550199"} if provider == "telnyx" else {}
    own = {"provider": provider, "provider_call_id": phone.call}
    assert json.loads(lease.session)["metadata"] == own | numbers | {
        "customer": "a1",
        "campaign": "spring",
    }
    await lease_where(store, lease.id, reason="client_close")


@each_provider
async def test_keys_reach_the_agent_and_a_backend_and_interrupt_the_answer(site, store, provider):
    url = await site.serving(puppet := Puppet())
    async with phoning(provider) as phone:
        stream = await phone.dial(url)
        backend = await site.ga(url, call_id=(await session_of(store)).id)
        puppet.play(*STORY, None)
        await phone.press("12#")
        await until(lambda: stream.heard)
        await phone.press("9")
        await until(lambda: stream.clears and len(puppet.told["respond"]) == 2)
        keys = [await backend.until("input_audio_buffer.dtmf_event_received") for _ in range(4)]
    assert [key["event"] for key in keys] == list("12#9")
    first, second = ([item.text for item in told.history] for told in puppet.told["respond"])
    assert first == ["[Key pressed: 1]", "[Key pressed: 2]", "[Key pressed: #]"]
    assert second[-1] == "[Key pressed: 9]"
    assert len(second[-2].split()) < len(STORY)


async def test_dialling_again_sends_what_was_not_played_but_not_what_was_cleared(site, store):
    url = await site.serving(puppet := Puppet())
    other = (await site.gateway()).url
    async with phoning() as phone:
        first = await phone.dial(url)
        puppet.play(*STORY, None)
        await phone.press("#")
        await until(lambda: first.heard)
        puppet.play(*(answer := words("long", seconds=2)), None)
        await phone.press("#")
        (cleared,) = await until(lambda: first.clears)
        await until(lambda: len(first.heard) > cleared + PHONE.byte_count(0.7))
        lease = await session_of(store)
        await recorded(store)
        phone.drop()
        await lease_where(store, lease.id, state="detached")
        second = await phone.dial(other)
        await until(lambda: second.heard.endswith(sound(answer)[-160:]))
        assert overlap(first.heard[cleared:], second.heard, sound(answer)) < 0.7
        assert (await session_of(store)).id == lease.id


async def test_a_goodbye_is_played_in_full_and_then_the_provider_is_refused(site, store):
    url = await site.serving(puppet := Puppet())
    async with phoning() as phone:
        stream = await phone.dial(url)
        puppet.play(*(goodbye := words("good", "bye", seconds=0.51)), None)
        await phone.press("#")
        await until(lambda: stream.heard)
        await recorded(store)
        # An adapter's own hang-up would wait for the playback, and hide a gateway that does not.
        await store.end((await session_of(store)).id, "agent_hangup", hangup=True)
        assert await phone.closed() == (1000, "agent_hangup")
        assert stream.heard.rstrip(b"\xff") == sound(goodbye).rstrip(b"\xff")
        await phone.dial(url)
        assert await phone.closed() == (1008, "session_closed: The call's session has ended")
    assert len(puppet.told["open"]) == 1


async def test_a_hang_up_by_a_backend_cuts_the_answer(site, store):
    url = await site.serving(puppet := Puppet())
    async with phoning() as phone:
        stream = await phone.dial(url)
        puppet.play(*STORY, None)
        await phone.press("#")
        await until(lambda: stream.heard)
        await site.rest(url, f"/v1/realtime/calls/{(await session_of(store)).id}/hangup", json={})
        assert await phone.closed() == (1000, "backend_hangup")
        assert len(stream.heard) < PHONE.byte_count(10)


async def test_audio_goes_on_if_the_provider_returns_no_marks(site):
    url = await site.serving(puppet := Puppet())
    async with phoning() as phone:
        phone.returns_marks = False
        stream = await phone.dial(url)
        puppet.play(*(answer := words("long", seconds=2.5)), None)
        await phone.press("#")
        await until(lambda: stream.received == sound(answer))


async def test_a_drain_serves_a_phone_until_the_timeout_and_the_call_then_moves(site, store):
    await site.worker(puppet := Puppet())
    draining, other = await site.gateway(), await site.gateway()
    async with phoning() as phone:
        stream = await phone.dial(draining.url)
        await recorded(store)
        name = process_name(draining.broker.process)
        assert (await preview_drain(store, "gateway", name)).cannot_resume == 1
        draining.service.drain()
        puppet.play(*(answer := words("still", "here")), None)
        await phone.press("#")
        await until(lambda: stream.heard == sound(answer))
        draining.service.drain(0)
        assert await phone.closed() == (1012, "resume")
        await phone.dial(other.url)
        await lease_where(store, (await session_of(store)).id, generation=2, state="active")


@each_provider
async def test_a_stream_that_a_restarting_proxy_closes_is_no_hang_up(site, store, provider):
    url = await site.serving(Puppet())
    async with phoning(provider) as phone:
        stream = await phone.dial(url)
        lease = await session_of(store)
        await stream.socket.close(code=1001)
        await lease_where(store, lease.id, state="detached")
        await phone.dial(url)
        await lease_where(store, lease.id, state="active", generation=2)


async def test_a_call_that_ends_at_once_is_not_opened_again(site, store, proxy):
    class Refusing(Puppet):
        async def on_open(self, context):
            context.session.hang_up("blocked")

    await site.worker(Refusing())
    url = (await site.gateway(redis=proxy.url)).url
    proxy.delay = lambda: 0.01
    async with phoning() as phone:
        await phone.dial(url)
        await phone.closed()
        await phone.dial(url)
        assert (await phone.closed())[0] == 1008
