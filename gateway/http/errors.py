"""Turns errors before the WebSocket upgrade into HTTP responses with OpenAI's error body."""

import math

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from broker.connection.errors import RateLimited
from stayline import StaylineError

_STATUSES = {
    "invalid_api_key": 401,
    "invalid_resume_token": 401,
    "forbidden": 403,
    "model_not_allowed": 403,
    "model_not_found": 404,
    "call_not_found": 404,
    "old_layout": 409,
    "session_resume_conflict": 409,
    "resume_raced": 409,
    "session_resume_expired": 410,
    "journal_gap": 410,
    "state_lost": 410,
    "resource_exhausted": 429,
    "rate_limit_exceeded": 429,
    "concurrency_limit_exceeded": 429,
}


def error_response(error: StaylineError, status: int | None = None) -> web.Response:
    info, headers = error.to_info(), {}
    default = 503 if error.retryable else 500 if info.type == "server_error" else 400
    status = status or _STATUSES.get(error.code, default)
    if error.retryable:
        seconds = error.seconds if isinstance(error, RateLimited) else 1
        headers["Retry-After"] = str(max(math.ceil(seconds), 1))
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    body = {"error": msgspec.to_builtins(info) | {"param": None}}
    return web.json_response(body, status=status, headers=headers)


@web.middleware
async def json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except StaylineError as error:
        return error_response(error)
    except web.HTTPClientError as error:
        code = error.reason.lower().replace(" ", "_")
        return error_response(StaylineError(code, error.text or error.reason), error.status)
