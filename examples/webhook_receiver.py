"""Receives Stayline's webhooks, and prints the transcript of each call that has ended.

STAYLINE_WEBHOOK_SECRET=whsec_... python webhook_receiver.py PORT
"""

import os
import sys

from aiohttp import web
from openai import InvalidWebhookSignatureError, OpenAI

webhooks = OpenAI(api_key="unused", webhook_secret=os.environ["STAYLINE_WEBHOOK_SECRET"]).webhooks
seen: set[str] = set()


async def receive(request: web.Request) -> web.Response:
    try:
        webhooks.verify_signature(await request.read(), request.headers)
    except (InvalidWebhookSignatureError, ValueError):
        return web.Response(status=400)
    event = await request.json()
    # A webhook can arrive more than once.
    if event["type"] == "session.ended" and event["id"] not in seen:
        seen.add(event["id"])
        for item in event["data"]["transcript"]:
            print(f"{item['role']}: {item.get('name') or item['text']!r}")
        print(f"Ended: {event['data']['reason']!r}", flush=True)
    return web.Response()


app = web.Application(client_max_size=2**23)
app.router.add_post("/", receive)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None)
