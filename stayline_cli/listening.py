"""Serves an HTTP application on a port."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from aiohttp import web

from stayline import StaylineError

# When a gateway dies, all of its calls knock here at once.
_BACKLOG = 4096
_SHUTDOWN_TIMEOUT = 0.5


@asynccontextmanager
async def listening(app: web.Application, host: str, port: int, flag: str) -> AsyncIterator[str]:
    """Gives HOST:PORT as it was bound. An error names the port's `flag`."""
    # No access log: a query can hold a credential.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_TIMEOUT)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
        except (OSError, UnicodeError) as error:
            code = getattr(error, "errno", None) or 0
            cause = os.strerror(code) if code > 0 else "no such host"
            raise StaylineError(
                "cannot_listen", f"Cannot listen on {host}:{port} for {flag}: {cause}"
            ) from None
        bound_host, bound_port, *_ = runner.addresses[0]
        yield f"[{bound_host}]:{bound_port}" if ":" in bound_host else f"{bound_host}:{bound_port}"
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()
