"""What the two test bots share: their words, and tools that a test can watch and delay."""

import asyncio
import gc
import json
import os
import threading
from pathlib import Path

import aiohttp

INSTRUCTIONS, GREETING, GOODBYE = "You take bookings.", "Good morning.", "Thank you, goodbye."

# The arguments of each model's client, if it does not use the scripted server.
STT, LLM = json.loads(os.environ.get("REAL_MODELS", "[{}, {}]"))


async def tell_test(**body):
    url = f"{os.environ['OPENAI_BASE_URL']}/notes"
    async with aiohttp.request("POST", url, json=body) as response:
        await response.read()


async def book(state, name):
    state["bookings"] = state.get("bookings", 0) + 1
    await tell_test(book=name)
    return f"Booking {state['bookings']}"


async def count_resources():
    # An OpenAI client closes its connections in a task that starts when the client is collected.
    earlier = asyncio.all_tasks()
    gc.collect()
    await asyncio.gather(*asyncio.all_tasks() - earlier, return_exceptions=True)
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = {
        "tasks": len(asyncio.all_tasks()),
        "threads": sum(not t.name.startswith("asyncio") for t in threading.enumerate()),
        "files": len(list(Path("/proc/self/fd").iterdir())),
        "objects": len(gc.get_objects()),
        "megabytes": pages * os.sysconf("SC_PAGE_SIZE") >> 20,
    }
    return json.dumps(counts)
