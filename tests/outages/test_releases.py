"""This release shares a Redis with the one before it, through an upgrade and a rollback."""

import signal
from pathlib import Path

import pytest

from tests.support.callers import all_hear_more, calling
from tests.support.command import run
from tests.support.waiting import lease_where
from tests.support.wire import DELTA

PREVIOUS = "453e50d"


@pytest.fixture
async def older(tmp_path, monkeypatch):
    """Starts a process of the previous release."""
    archive, root = tmp_path / "previous.tar", Path(__file__).parents[2]
    if (await run("git", "archive", "--output", archive, PREVIOUS, cwd=root)).status != 0:
        pytest.skip("It needs the project's git history")
    await run("tar", "-xf", archive, cwd=tmp_path)

    async def older(starting):
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONPATH", str(tmp_path))
            return await starting

    return older


async def stop(node):
    node.process.signal(signal.SIGTERM)
    assert await node.process.wait() == 0


async def test_calls_move_between_releases(stack, site, older):
    old_gateway, worker = await older(stack.gateway()), await older(stack.worker("echo"))
    gateway = await stack.gateway()
    quiet = await site.open(gateway.url, "echo")
    async with calling([old_gateway.url, gateway.url], 4) as callers:
        upgraded = await stack.worker("echo")
        await stop(worker)
        await all_hear_more(callers)
        await older(stack.worker("echo"))
        await stop(old_gateway)
        await upgraded.process.kill()
        await all_hear_more(callers)
    # Its second worker wrote nothing.
    await lease_where(site.store, quiet.session_id, term=3)
    await quiet.append(b"aa")
    await quiet.until(DELTA)
    await (await site.resume(gateway.url, quiet)).until("session.resumed")
