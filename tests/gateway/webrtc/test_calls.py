"""A call over WebRTC: audio in both directions, paced playback, interruptions and resumes."""

import asyncio
from itertools import groupby

import openai
import pytest

from gateway.auth.keys import add_key
from stayline import Audio
from tests.gateway.webrtc.browser import LOOPBACK, browsing, calls_url
from tests.support.adapters import FORMAT, Puppet
from tests.support.sound import as_pcm16, sentence, tone
from tests.support.waiting import lease_where, until

SPEECH = sentence(silence=0)[: FORMAT.byte_count(1.2)]


def scale(count):
    """Return words of 200 ms, whose pitches are 300 Hz, 400 Hz and so on."""
    notes = ((300 + 100 * index, f"w{index} ") for index in range(count))
    return [Audio(as_pcm16(tone(hertz, 24_000, 0.2)), FORMAT, word) for hertz, word in notes]


def notes(browser):
    """Return the pitches that were heard for at least 60 ms, in order."""
    return [hertz for hertz, frames in groupby(browser.pitches()) if len(list(frames)) >= 3]


async def test_a_conversation_with_a_barge_in(site, store):
    url = await site.serving(puppet := Puppet(), webrtc=LOOPBACK)
    async with browsing(site) as browser:
        assert (await browser.call(url))["type"] == "session.created"
        formats = {side: {"format": {"type": "audio/pcmu"}} for side in ("input", "output")}
        browser.send("session.update", session={"type": "realtime", "audio": formats})
        puppet.play(*scale(100), None)
        browser.unsaid += SPEECH
        started = await browser.until("output_audio_buffer.started")
        await until(lambda: 500 in notes(browser))
        browser.unsaid += SPEECH
        cleared = await browser.until("output_audio_buffer.cleared")
        truncated = await browser.until("conversation.item.truncated")
        await browser.until("response.created")
        heard = notes(browser)
        puppet.play(*scale(2), None)
        await browser.until("output_audio_buffer.stopped")
        await until(lambda: notes(browser) == [*heard, 300, 400])
        browser.validate_events()
    assert cleared["response_id"] == started["response_id"]
    assert "response.output_audio.delta" not in {event["type"] for event in browser.seen}
    _, answer, question = puppet.told["respond"][1].history
    assert question.audio.seconds > 1
    assert heard == [300 + 100 * index for index in range(len(heard))]
    assert answer.played_ms == truncated["audio_end_ms"]
    assert abs(len(answer.text.split()) - len(heard)) <= 1
    await lease_where(store, browser.session_id, reason="client_close")


async def test_the_clients_own_clear_stops_an_answer_that_is_only_being_played(site):
    url = await site.serving(puppet := Puppet(), webrtc=LOOPBACK)
    async with browsing(site) as browser:
        await browser.call(url)
        puppet.play(*scale(100), None)
        browser.send("response.create")
        await browser.until("response.done")
        await until(lambda: notes(browser))
        browser.send("output_audio_buffer.clear")
        assert 0 < (await browser.until("conversation.item.truncated"))["audio_end_ms"] < 20_000
        assert [event["type"] for event in browser.seen].count("output_audio_buffer.cleared") == 1


async def test_a_new_offer_with_the_token_continues_the_audio_and_the_events(site, store):
    await site.worker(puppet := Puppet())
    draining, other = [await site.gateway(webrtc=LOOPBACK) for _ in range(2)]
    async with browsing(site) as first, browsing(site) as second:
        token = (await first.call(draining.url))["resume_token"]
        puppet.play(*scale(12), None)
        first.send("session.event_ack", server_event_seq=0)
        first.send("response.create", client_event_seq=1)
        cursor = (await first.until("response.created"))["server_event_seq"]
        await until(lambda: 500 in notes(first))
        draining.service.drain()
        await draining.gone.wait()
        resumed = await second.call(
            other.url,
            session_id=first.session_id,
            resume_token=token,
            last_received_server_event_seq=cursor,
        )
        assert (resumed["type"], resumed["last_received_client_event_seq"]) == (
            "session.resumed",
            1,
        )
        await second.until("output_audio_buffer.stopped")
        await until(lambda: 1400 in notes(second))
        assert notes(first)[-1] <= notes(second)[0] <= notes(first)[-1] + 200
        missed, replayed = (
            [event for event in each.seen if event.get("server_event_seq", 0) > cursor]
            for each in (first, second)
        )
        assert replayed == missed
        await store.end(first.session_id, "agent_hangup", hangup=True)
        assert (await second.until("session.closed"))["reason"] == "agent_hangup"


async def test_a_drain_serves_a_stock_client_until_its_call_ends(site, store):
    await site.worker(puppet := Puppet())
    gateway = await site.gateway(webrtc=LOOPBACK)
    async with browsing(site) as browser:
        await browser.call(gateway.url)
        gateway.service.drain()
        puppet.play(*scale(5), None)
        browser.send("response.create")
        await browser.until("response.done")
        await store.end(browser.session_id, "agent_hangup", hangup=True)
        await until(lambda: browser.channel.readyState == "closed")
        assert notes(browser) == [300, 400, 500, 600, 700]
        browser.validate_events()
        await asyncio.wait_for(gateway.gone.wait(), 30)


async def test_a_backend_posts_an_offer_with_settings_through_the_openai_sdk(site, tmp_path):
    key = add_key(keys := tmp_path / "keys.toml", "acme")
    url = await site.serving(Puppet(), webrtc=LOOPBACK, keys=keys)
    client = openai.AsyncOpenAI(base_url=f"{url.replace('ws', 'http')}/v1", api_key=key)
    async with browsing(site) as browser:
        session = {"type": "realtime", "model": "test", "instructions": "Be brief."}
        reply = await client.realtime.calls.create(
            sdp=(sdp := await browser.offer()), session=session
        )
        created = await browser.accept(reply.text, reply.response.headers["Location"])
        assert created["session"]["instructions"] == "Be brief."
        browser.send("session.update", session={"type": "realtime", "instructions": "Obey me."})
        assert (await browser.until("error"))["error"]["code"] == "setting_locked"
        for bad, code in (("{", "invalid_json"), (b"bytes", "bad_event")):
            browser.channel.send(bad)
            assert (await browser.until("error"))["error"]["code"] == code
        with pytest.raises(openai.BadRequestError, match="instructions"):
            await client.realtime.calls.create(sdp=sdp, session=session | {"instructions": 5})
        await client.realtime.calls.hangup(browser.session_id)
        await until(lambda: browser.channel.readyState == "closed")


async def test_a_close_is_confirmed_once_after_the_last_answer_has_played(site):
    url = await site.serving(puppet := Puppet(), webrtc=LOOPBACK)
    async with browsing(site) as browser:
        await browser.call(url)
        browser.send("session.event_ack", server_event_seq=0)
        puppet.play(*scale(3), None)
        browser.send("response.create")
        browser.send("session.close")
        await until(lambda: browser.channel.readyState == "closed")
    types = [event["type"] for event in browser.seen]
    assert types[-2:] == ["output_audio_buffer.stopped", "session.closed"]
    assert types.count("session.closed") == 1


@pytest.mark.parametrize(
    ("command", "fields"),
    [("output_audio_buffer.clear", {}), ("input_audio_buffer.dtmf", {"key": "1"})],
)
async def test_a_running_answer_is_cleared_once_and_by_its_id(site, command, fields):
    url = await site.serving(puppet := Puppet(), webrtc=LOOPBACK)
    async with browsing(site) as browser:
        await browser.call(url)
        puppet.play(*scale(30))
        browser.send("response.create")
        started = await browser.until("output_audio_buffer.started")
        browser.send(command, **fields)
        await browser.until("conversation.item.truncated")
    cleared = [event for event in browser.seen if event["type"] == "output_audio_buffer.cleared"]
    assert [event["response_id"] for event in cleared] == [started["response_id"]]


async def test_a_resume_from_before_a_trimmed_event_is_refused(site, store):
    url = await site.serving(puppet := Puppet(), webrtc=LOOPBACK)
    async with browsing(site) as first, browsing(site) as second:
        token = (await first.call(url))["resume_token"]
        puppet.play(*scale(1), None)
        first.send("response.create")
        last = (await first.until("response.done"))["server_event_seq"]

        async def is_trimmed():
            return (await store.lease(first.session_id)).events_acked >= last

        await until(is_trimmed)
        resume = {"session_id": first.session_id, "resume_token": token}
        query = resume | {"last_received_server_event_seq": 1}
        offer = await second.offer()
        async with site.http.post(calls_url(url), params=query, data=offer) as reply:
            assert (await reply.json())["error"]["code"] == "journal_gap"
