"""Finds out why a gateway refuses a browser, which never tells a page why an upgrade failed."""

from aiohttp import hdrs, web

from gateway.server import Gateway
from stayline import ErrorInfo, StaylineError

# The Authorization header already carries the admin token.
_KEY_HEADER = "Stayline-Api-Key"


async def refusal_of(gateway: Gateway, request: web.Request) -> ErrorInfo | None:
    """Return the gateway's error for the request's API key and origin, or `None` if it has none."""
    key = request.headers.get(_KEY_HEADER, "").rpartition(" ")[2]
    headers = {"Authorization": f"Bearer {key}"}
    if (origin := request.headers.get(hdrs.ORIGIN)) is not None:
        headers["Origin"] = origin
    # Every public route has the same access check. Run the cheapest one, without a connection.
    probe = request.clone(method="GET", rel_url="/v1/models", headers=headers, host="localhost")
    try:
        await (await gateway.app.router.resolve(probe)).handler(probe)
    except StaylineError as error:
        return error.to_info()
    return None
