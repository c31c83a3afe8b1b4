"""Starts gateways and workers as child processes that share one Redis."""

import json
import sys
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import anyio

from stayline_cli.local.child import Child, OnLine
from stayline_cli.local.redis import own_redis

# -P keeps the current folder off sys.path, so that a user's `workers` module cannot shadow ours.
STAYLINE = (sys.executable, "-P", "-m", "stayline_cli")


class Node(NamedTuple):
    process: Child
    admin: str
    url: str
    """The WebSocket URL of a gateway. It is empty for a worker."""

    @property
    def name(self) -> str:
        return self.process.name


class LocalStack:
    def __init__(self, redis: str, prefix: str, on_line: OnLine | None) -> None:
        self.redis = redis
        self.prefix = prefix
        # Pass the URL in the environment, so that `ps` does not show its password.
        self.environment = {"STAYLINE_REDIS": redis}
        self.children: list[Child] = []
        self.nodes: dict[str, Node] = {}
        self._on_line = on_line
        self._started: Counter[str] = Counter()

    async def gateway(self, *flags: str, under: Sequence[str] = ()) -> Node:
        """Start a gateway. `under` is a wrapper command, such as `ip netns exec NAME`."""
        return await self._start("gateway", ["--port=0", *flags], [*under, *STAYLINE])

    async def worker(self, adapter: str, *flags: str, python: str = sys.executable) -> Node:
        program = [python, *STAYLINE[1:]]
        return await self._start("worker", [f"--adapter={adapter}", *flags], program)

    async def kill(self) -> None:
        with anyio.CancelScope(shield=True):
            for child in self.children:
                await child.kill()

    async def _start(self, role: str, flags: Sequence[str], program: Sequence[str]) -> Node:
        self._started[role] += 1
        name = f"{role}-{self._started[role]}"
        command = [*program, role, f"--name={name}", f"--prefix={self.prefix}"]
        command += ["--admin-port=0", "--log-format=json", *flags]
        child = await Child.start(name, command, self.environment, self._on_line)
        self.children.append(child)
        started = json.loads(await child.line_with('"event": "started"'))
        self.nodes[name] = Node(child, f"http://{started['admin']}", started.get("url", ""))
        return self.nodes[name]


@asynccontextmanager
async def local_stack(
    redis: str | None = None, *, prefix: str = "stayline", on_line: OnLine | None = None
) -> AsyncIterator[LocalStack]:
    """Create a stack, and kill its processes on exit. Starts a Redis if no URL is given."""
    async with AsyncExitStack() as resources:
        url = redis or (await resources.enter_async_context(own_redis())).url
        stack = LocalStack(url, prefix, on_line)
        try:
            yield stack
        finally:
            await stack.kill()
