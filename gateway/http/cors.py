"""Lets pages of any origin post a WebRTC offer and read the reply.

No cookie is involved. The offer itself is checked like any other request, by its key or its origin.
"""

from aiohttp import hdrs, web

CALLS_PATH = "/v1/realtime/calls"

_PREFLIGHT_SECONDS = 7200


async def preflight(request: web.Request) -> web.Response:
    headers = {
        hdrs.ACCESS_CONTROL_ALLOW_METHODS: "POST",
        hdrs.ACCESS_CONTROL_ALLOW_HEADERS: request.headers.get(
            hdrs.ACCESS_CONTROL_REQUEST_HEADERS, ""
        ),
        hdrs.ACCESS_CONTROL_MAX_AGE: str(_PREFLIGHT_SECONDS),
    }
    return web.Response(status=204, headers=headers)


async def allow_origins(request: web.Request, response: web.StreamResponse) -> None:
    if request.path == CALLS_PATH:
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = "*"
        response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = "Location, Retry-After"
