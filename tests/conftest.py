import gc
import re
from contextlib import suppress

import pytest
import structlog

from broker import open_store
from stayline_cli.local.redis import own_redis
from tests.support.fleets import stack_without_overload_guard
from tests.support.keys import check_ga_events, check_nothing_is_stranded
from tests.support.proxy import proxied
from tests.support.sdk_types import validators
from tests.support.site import open_site

UNEXPECTED = '"crashed"|runtime failed|session failed|background task failed'


@pytest.fixture(scope="session", autouse=True)
def warmed_up():
    """Import and freeze now, so that neither imports nor the GC stall servers in this process."""
    validators()
    # If `rich` is installed, structlog would take about a second to print each traceback.
    plain = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    structlog.configure(processors=[*structlog.get_config()["processors"][:-1], plain])
    gc.freeze()


@pytest.fixture(autouse=True)
def no_downloads(request, monkeypatch):
    """Keep the processes of an ordinary test from downloading a model, such as the turn model."""
    if not request.node.get_closest_marker("download"):
        # The library reads the variable at import, and later tests may need to download.
        with suppress(ImportError):
            import huggingface_hub.constants  # noqa: F401
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(autouse=True)
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
async def redis():
    """A Redis for this test alone. The test fails if it leaves a session's key without expiry."""
    async with own_redis() as server:
        yield server
        if server.process.running:
            await check_nothing_is_stranded(server.url)
            await check_ga_events(server.url)


@pytest.fixture
async def store(redis):
    async with open_store(redis.url) as store:
        yield store


@pytest.fixture
async def site(redis, store):
    """Gateways and workers in this process, where a test can look at its adapter."""
    async with open_site(redis.url, store) as site:
        yield site


@pytest.fixture
async def stack(redis):
    """Gateways and workers as processes, which a test can signal."""
    async with stack_without_overload_guard(redis.url) as stack:
        yield stack
        logs = [f"{child.name}: {line}" for child in stack.children for line in child.lines]
        print(*logs[-300:], sep="\n")
        assert not [line for line in logs if re.search(UNEXPECTED, line)]


@pytest.fixture
async def proxy(redis):
    """A TCP proxy in front of Redis, which a test can slow down or disconnect."""
    async with proxied(redis.url) as proxy:
        yield proxy
