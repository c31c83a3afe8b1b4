"""The `echo` adapter. It returns each frame at once, so a lost or repeated frame is visible."""

from collections.abc import AsyncIterator

from stayline import Adapter, Audio, Capabilities, Chunk, InputContext, ResponseContext


class Echo(Adapter):
    capabilities = Capabilities(
        proactive=True, handles_overlap=True, continues_responses=True, settings=()
    )

    async def should_respond(self, context: InputContext) -> bool:
        return isinstance(context.input, Audio)

    async def respond(self, context: ResponseContext) -> AsyncIterator[Chunk]:
        async for input in context.input:
            if isinstance(input, Audio):
                yield input
            elif input.modality == "audio":
                return
