"""Run with the release's source: stops an answer midway, and prints its text and its cache."""

import asyncio
import json
import sys

import torch

from stayline import Item
from workers.adapters.voice.local.chat import LocalChat
from workers.adapters.voice.local.language_model import LanguageModel
from workers.adapters.voice.options import Options
from workers.adapters.voice.stages import Question


def question(session_id):
    history = [Item(id="item_0", role="user", modality="text", text="Hello")]
    fields = {"instructions": "Be brief", "max_tokens": 30, "temperature": 0.2}
    return Question(session_id=session_id, response_id="resp", history=history, **fields)


async def main(folder):
    model = LanguageModel(folder, torch.device("cpu"), "float32")
    chat = LocalChat(model, Options(max_tokens=30), 2)
    whole = [piece async for piece in chat.write(question("other")) if isinstance(piece, str)]
    answer = chat.write(question("call"))
    start = [await anext(answer) for _ in range(5)]
    await answer.aclose()
    parts = [part.hex() async for part in chat.export_cache("call", 2**20)]
    await chat.stop()
    print(json.dumps(["".join(whole), "".join(start), parts]))


asyncio.run(main(sys.argv[1]))
