"""`stayline dev` and `stayline demo`, which start and stop their own processes."""

import os
import re
import signal

import aiohttp
import pytest

from stayline import connect
from stayline_cli.local.child import Child
from stayline_cli.local.stack import STAYLINE
from stayline_cli.recording import SENTENCE, read_recording
from tests.support.calls import ask
from tests.support.command import stayline
from tests.support.webhooks import SECRET, webhook_receiver


async def test_demo_saves_the_reply_and_removes_its_redis_keys(redis, store, tmp_path):
    # A user's module named `workers` must not shadow ours.
    (tmp_path / "workers.py").write_text("raise SystemExit('the wrong workers')")
    result = await stayline("demo", "--redis", redis.url, cwd=tmp_path)
    assert result.status == 0, result
    assert re.findall(r"kill -9 \d+ \((\w+)", result.out) == ["gateway", "worker"]
    assert read_recording(tmp_path / "stayline-demo.wav") == read_recording(SENTENCE)
    assert await store.command("KEYS", "*") == [b"stayline:layout"]


@pytest.fixture
async def receiver():
    async with webhook_receiver() as receiver:
        yield receiver


async def test_dev_survives_a_killed_gateway_and_stops_everything_on_ctrl_c(receiver):
    command = [*STAYLINE, "dev", "--port=0", f"--webhook-url={receiver.url}"]
    dev = await Child.start("dev", command, {"STAYLINE_WEBHOOK_SECRET": SECRET})
    try:
        await dev.line_with("Ctrl-C")
        rows = [line.split() for line in dev.lines if re.match(r"\w+-\d +\d+ ", line)]
        pids = [int(row[1]) for row in rows]
        async with connect([row[2] for row in rows[:2]]) as call:
            os.kill(pids[0], signal.SIGKILL)
            assert await ask(call, "hello") == "hello"
        await dev.line_with("gateway-1 exited")
        assert [line["text"] for line in (await receiver.data_of("session.ended"))["transcript"]]
        async with aiohttp.request("GET", (await dev.line_with("Console:")).split()[1]) as console:
            assert "<title>Stayline</title>" in await console.text()
        dev.signal(signal.SIGINT)
        assert await dev.wait() == 0
    finally:
        await dev.kill()
    assert len(pids) == 4
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
