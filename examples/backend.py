"""Joins a live call as its backend, and answers its tool calls, also across a gateway's loss.

OPENAI_BASE_URL=http://127.0.0.1:8080/v1 OPENAI_API_KEY=... python backend.py CALL_ID
"""

import asyncio
import sys
import time

from openai import AsyncOpenAI

CLOCK = {"type": "function", "name": "clock", "description": "Tell the time."}


async def main(call_id: str) -> None:
    # With `on_reconnecting`, the SDK joins again when its socket is lost.
    client = AsyncOpenAI()
    async with client.realtime.connect(call_id=call_id, on_reconnecting=lambda _: None) as call:
        await call.session.update(session={"type": "realtime", "tools": [CLOCK]})
        async for event in call:
            if event.type == "session.updated":
                print("Ready", flush=True)
            elif event.type == "response.done":
                calls = [item for item in event.response.output if item.type == "function_call"]
                for item in calls:
                    output = {"call_id": item.call_id, "output": time.strftime("%H:%M")}
                    await call.conversation.item.create(
                        item={"type": "function_call_output", **output}
                    )
                if calls:
                    await call.response.create()


asyncio.run(main(sys.argv[1]))
