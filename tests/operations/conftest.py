"""A browser and a fleet that all the tests of one module share, because both are slow to start."""

import re

import pytest

from broker import open_store
from stayline_cli.local.redis import own_redis
from tests.conftest import UNEXPECTED
from tests.operations.browser import browsing, chromium
from tests.support.fleets import stack_without_overload_guard


@pytest.fixture(scope="module", autouse=True)
def anyio_backend():
    """The usual backend, with the scope that the shared fixtures need."""
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(scope="module")
async def browser(tmp_path_factory):
    async with chromium(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture
async def page(browser):
    async with browsing(browser) as page:
        yield page


@pytest.fixture(scope="module")
async def shared_stack():
    async with own_redis() as redis, stack_without_overload_guard(redis.url) as stack:
        stack.environment["HF_HUB_OFFLINE"] = "1"
        yield stack
        logs = [line for child in stack.children for line in child.lines]
        assert not [line for line in logs if re.search(UNEXPECTED, line)]


@pytest.fixture(scope="module")
async def shared_store(shared_stack):
    async with open_store(shared_stack.redis) as store:
        yield store
