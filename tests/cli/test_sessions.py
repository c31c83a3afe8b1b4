"""`stayline sessions`."""

import asyncio
import json

from stayline_cli.local.child import Child
from stayline_cli.local.stack import STAYLINE
from tests.support.command import listing, stayline
from tests.support.wire import DELTA
from workers.adapters.parrot import Parrot


async def test_list_show_and_close(site, redis):
    url = await site.serving(Parrot())
    wire = await site.open(url, metadata={"call": "\x9b2J\u202e\n"})
    other = await site.open(url)
    table, shown, as_json = await asyncio.gather(
        stayline("sessions", "list", "--redis", redis.url),
        stayline("sessions", "show", wire.session_id, "--redis", redis.url),
        stayline("sessions", "show", wire.session_id, "--json", "--redis", redis.url),
    )
    assert [line.split()[:4] for line in table.out.splitlines()[:2]] == [
        ["ID", "MODEL", "TENANT", "STATE"],
        [wire.session_id, "test", "default", "active"],
    ]
    assert r'{"call": "\x9b2J\u202e\n"}' in shown.out
    assert json.loads(as_json.out)["metadata"] == {"call": "\x9b2J\u202e\n"}
    assert (await stayline("sessions", "close", wire.session_id, "--redis", redis.url)).status == 0
    assert (await wire.until("session.closed"))["reason"] == "operator_close"
    assert [row["id"] for row in await listing(redis.url, "sessions")] == [other.session_id]


async def test_an_unknown_id(store, redis):
    result = await stayline("sessions", "show", "nonsense", "--redis", redis.url)
    assert "No such session" in result.failure()


async def test_tail_follows_to_the_end_without_the_audio(site, redis):
    wire = await site.open(await site.serving(Parrot()))
    command = [*STAYLINE, "sessions", "tail", wire.session_id, f"--redis={redis.url}"]
    tail = await Child.start("tail", command)
    await tail.line_with("session.updated")
    await wire.append(b"abcd")
    await wire.commit()
    await wire.send("session.close")
    await wire.closed()
    assert await tail.wait() == 0
    followed = [json.loads(line) for line in tail.lines]
    assert [event["type"] for event in followed] == wire.types[1:]
    (delta,) = [event for event in followed if event["type"] == DELTA]
    assert (delta["audio_bytes"], "delta" in delta) == (4, False)
