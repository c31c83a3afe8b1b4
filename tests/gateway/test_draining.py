"""A draining gateway sends away the clients that resume, and serves the others."""

import aiohttp
import pytest

from tests.support.waiting import lease_where
from workers.adapters.echo import Echo


async def test_a_client_that_resumes_is_sent_away_with_its_input_stored(site):
    await site.worker(Echo())
    leaving, other = await site.gateway(), await site.gateway()
    first = await site.open(leaving.url)
    await first.send("session.event_ack", server_event_seq=1)
    await first.settle()
    leaving.service.drain()
    for _ in range(100):
        await first.append(b"aa")
    assert await first.closed() == 1012
    await leaving.gone.wait()
    second = await site.resume(other.url, first)
    await second.commit()
    await second.until("response.done")
    assert first.audio + second.audio == b"aa" * 100


async def test_any_other_is_served_until_it_hangs_up(site):
    await site.worker(Echo())
    leaving = await site.gateway()
    resumer, plain = await site.open(leaving.url), await site.open(leaving.url)
    await resumer.append(b"aa", client_event_seq=1)
    await resumer.until("session.input_ack")
    leaving.service.drain()
    assert await resumer.closed() == 1012
    with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
        await site.dial(leaving.url)
    assert (refusal.value.status, refusal.value.headers["Retry-After"]) == (503, "1")
    await plain.settle()
    await plain.send("session.close")
    assert await plain.closed() == 1000
    await leaving.gone.wait()


async def test_or_until_the_deadline_and_can_then_still_resume(site):
    await site.worker(Echo())
    leaving = await site.gateway(drain_timeout=0.2)
    plain = await site.open(leaving.url)
    leaving.service.drain()
    assert await plain.closed() == 1012
    await lease_where(site.store, plain.session_id, state="detached")
    await (await site.resume((await site.gateway()).url, plain)).settle()
