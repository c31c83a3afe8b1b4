"""Delivers the webhooks that report each session's start and end, signed as Standard Webhooks."""

import base64
import hmac
import time
from contextlib import suppress
from functools import partial

import aiohttp
import anyio
import msgspec
import structlog

from broker import Store
from broker.concurrency.background_tasks import BackgroundTasks
from broker.concurrency.wakeup import Wakeup
from broker.records import webhook_queue
from broker.records.transcript import read_metadata, read_transcript
from broker.schema.keys import ShardKeys
from broker.schema.record import Webhook
from gateway.metrics import WEBHOOKS
from gateway.settings import WebhookTarget
from stayline import StaylineError, __version__

_log = structlog.get_logger()

_MAX_PARALLEL = 16
_TIMEOUT, _RESERVED = 10.0, 15.0
# A gateway looks at once for its own sessions. Polling finds retries and dead gateways' sessions.
_POLL = 0.5
_WARNING_INTERVAL = 10.0


class WebhookSender:
    def __init__(self, store: Store, target: WebhookTarget) -> None:
        self._store = store
        self._target = target
        self._wakeup = Wakeup()
        self._due: set[ShardKeys] = set()
        self._running = 0
        self._is_failing = False
        self._next_poll = self._next_warning = 0.0

    def look_soon(self, session_id: str) -> None:
        """Look at a session's shard now. While the receiver fails, only polls make attempts."""
        if not self._is_failing:
            self._due.add(self._store.shard(session_id))
            self._wakeup.wake()

    async def run(self) -> None:
        tasks = BackgroundTasks(lambda error: _log.error("background task failed", exc_info=error))
        self._running = 0
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT)) as http:
            try:
                while True:
                    for webhook in await self._take():
                        tasks.start(partial(self._deliver, http, webhook))
                    with anyio.move_on_after(self._next_poll - time.monotonic()):
                        await self._wakeup.wait()
            finally:
                tasks.cancel()

    async def _take(self) -> list[Webhook]:
        if (now := time.monotonic()) >= self._next_poll:
            self._next_poll = now + _POLL
            self._due.update(self._store.reachable())
        taken: list[Webhook] = []
        while self._due and (room := _MAX_PARALLEL - self._running - len(taken)):
            with suppress(StaylineError):
                taken += await webhook_queue.take(self._store, self._due.pop(), room, _RESERVED)
        self._running += len(taken)
        return taken

    async def _deliver(self, http: aiohttp.ClientSession, webhook: Webhook) -> None:
        try:
            with suppress(StaylineError):
                problem = await self._post(http, event := await _event(self._store, webhook))
                self._note(event, problem)
                if await webhook_queue.settle(self._store, webhook, delivered=problem is None):
                    _log.error("webhook was given up", session=webhook.session, type=webhook.type)
        finally:
            self._running -= 1
            self.look_soon(webhook.session)

    async def _post(self, http: aiohttp.ClientSession, event: dict[str, object]) -> str | None:
        """Return what went wrong, or `None` if the receiver accepted the event."""
        body, sent_at = msgspec.json.encode(event), str(int(time.time()))
        signed = f"{event['id']}.{sent_at}.".encode() + body
        signature = base64.b64encode(hmac.digest(self._target.secret, signed, "sha256")).decode()
        headers = {
            "Content-Type": "application/json",
            "User-Agent": f"stayline/{__version__}",
            "webhook-id": str(event["id"]),
            "webhook-timestamp": sent_at,
            "webhook-signature": f"v1,{signature}",
        }
        post = http.post(self._target.url, data=body, headers=headers, allow_redirects=False)
        try:
            async with post as response:
                return None if 200 <= response.status < 300 else f"HTTP {response.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            # The error's text may quote the URL, which may hold a credential.
            return type(error).__name__

    def _note(self, event: dict[str, object], problem: str | None) -> None:
        WEBHOOKS.labels("failed" if problem else "delivered").inc()
        self._is_failing = problem is not None
        if problem and (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _WARNING_INTERVAL
            _log.warning("webhook failed, and will be retried", id=event["id"], cause=problem)


async def _event(store: Store, webhook: Webhook) -> dict[str, object]:
    data: dict[str, object] = {
        "call_id": webhook.session,
        "tenant": webhook.tenant,
        "model": webhook.model,
    }
    if webhook.type == "session.started":
        data["metadata"] = await read_metadata(store, webhook.session)
    else:
        transcript = await read_transcript(store, webhook.session)
        data |= {
            "metadata": transcript.metadata if transcript else {},
            "reason": (transcript and transcript.reason) or webhook.outcome,
            "seconds": webhook.duration_seconds,
            "usage": {
                "input_tokens": webhook.input_tokens,
                "output_tokens": webhook.output_tokens,
                "total_tokens": webhook.input_tokens + webhook.output_tokens,
                "input_audio_seconds": webhook.input_audio_seconds,
                "output_audio_seconds": webhook.output_audio_seconds,
            },
            "transcript": transcript.lines if transcript else [],
        }
    return {
        "id": f"evt_{webhook.session}_{webhook.type.removeprefix('session.')}",
        "object": "event",
        "type": webhook.type,
        "created_at": webhook.at // 1000,
        "data": data,
    }
