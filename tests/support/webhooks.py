"""A webhook receiver that checks each signature with the openai SDK."""

import base64
from contextlib import asynccontextmanager

from aiohttp import web
from openai import OpenAI

from gateway.settings import WebhookTarget
from stayline_cli.listening import listening
from tests.support.waiting import until

SECRET = f"whsec_{base64.b64encode(b'a key for the tests').decode()}"


class Receiver:
    def __init__(self):
        self.events = []
        self.attempts = []
        self.status = 200
        self._webhooks = OpenAI(api_key="unused", webhook_secret=SECRET).webhooks

    @property
    def settings(self):
        """The arguments of `Site.gateway` for a gateway that posts here."""
        return {"webhook": WebhookTarget(self.url, SECRET), "transcript_ttl": 60}

    async def handle(self, request):
        self._webhooks.verify_signature(await request.read(), request.headers)
        self.attempts.append(event := await request.json())
        assert request.headers["webhook-id"] == event["id"]
        status = await self.status() if callable(self.status) else self.status
        if status == 200:
            self.events.append(event)
        return web.Response(status=status)

    async def data_of(self, type):
        found = await until(lambda: [event for event in self.events if event["type"] == type])
        return found[0]["data"]


@asynccontextmanager
async def webhook_receiver():
    receiver, app = Receiver(), web.Application(client_max_size=2**23)
    app.router.add_post("/hook", receiver.handle)
    async with listening(app, "127.0.0.1", 0, "") as address:
        receiver.url = f"http://{address}/hook"
        yield receiver
