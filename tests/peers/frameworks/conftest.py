import os

import pytest

from tests.peers.caller import NO_TELEMETRY, UNSET_PREFIXES
from tests.peers.frameworks.scene import Scene
from tests.support.openai_server import openai_server


@pytest.fixture(params=["pipecat", "livekit"])
def framework(request):
    return request.param


@pytest.fixture
async def scene(framework, python_with, stack, store, monkeypatch):
    python = python_with(framework)
    for name in [name for name in os.environ if name.startswith(UNSET_PREFIXES)]:
        monkeypatch.delenv(name)
    async with openai_server() as server:
        stack.environment |= NO_TELEMETRY
        stack.environment |= {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "unused"}
        yield Scene(framework, python, stack, store, server)
