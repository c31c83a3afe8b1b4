"""Turns through the shipped client."""

from stayline import events


async def next_of(call, kind):
    async for event in call:
        if isinstance(event, kind):
            return event
        assert not isinstance(event, events.Error), event
    raise AssertionError(f"The call ended before a {kind}")


async def ask(call, text):
    """The text of the answer."""
    await call.send_text(text)
    (item,) = (await next_of(call, events.ResponseDone)).response.output
    return "".join(part.text or part.transcript for part in item.content)
