"""What the harness's callers and backends share."""

import aiohttp

SOCKET_ERRORS = (aiohttp.ClientError, OSError, TimeoutError)


class Refused(aiohttp.ClientError):
    """A gateway refused an upgrade. `error` is the error object in its response."""

    def __init__(self, error):
        self.error = error


async def raise_refusal(response):
    """Raise `Refused` for an error response, whose body aiohttp's own exception would omit."""
    if not response.ok:
        raise Refused((await response.json())["error"])


def abort(socket):
    connection = socket and socket._response.connection
    if connection and connection.transport:
        connection.transport.abort()
