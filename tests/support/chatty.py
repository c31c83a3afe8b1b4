"""Adapters that yield a little of everything, at a pace that leaves room to be interrupted."""

import asyncio

from stayline import Adapter, Audio, AudioFormat, Capabilities, FunctionCall, InputTranscript, Text


class Chatty(Adapter):
    async def respond(self, context):
        chunks = [InputTranscript(item.id, "heard") for item in context.history if item.audio]
        chunks += [FunctionCall(tool.name) for tool in context.tools[:2]]
        chunks += [Audio(bytes(960), AudioFormat("pcm16", 16_000), "Some words. "), Text("more")]
        for chunk in chunks:
            yield chunk
            await asyncio.sleep(0.002)


class Eager(Chatty):
    capabilities = Capabilities(proactive=True, input_format=AudioFormat("pcm_f32le", 16_000))

    async def respond(self, context):
        async for input in context.input:
            if not isinstance(input, Audio):
                return
            yield Audio(input.data, input.format, "word ")

    async def snapshot(self, context):
        return b"state"

    async def restore(self, context):
        pass


class Storyteller(Adapter):
    """Five words of a second each, sent ahead. It prints the answers that history holds."""

    async def respond(self, context):
        told = [item.text for item in context.history if item.role == "assistant"]
        print("history:", told, flush=True)
        for word in ("one", "two", "three", "four", "five"):
            yield Audio(bytes(16_000), AudioFormat("pcm16", 8000), f"{word} ")
