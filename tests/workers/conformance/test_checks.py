"""`check-adapter` passes correct adapters, and reports what is wrong with faulty ones."""

import asyncio
import time
from contextlib import suppress

import pytest

from stayline import Adapter, Audio, Capabilities, FunctionCall, Item, LoadContext, Text, Usage
from tests.support.adapters import FORMAT
from tests.support.command import stayline
from tests.support.sound import noise
from workers.adapters.echo import Echo
from workers.adapters.parrot import Parrot
from workers.conformance.checks import Checks


class Correct(Adapter):
    async def respond(self, context):
        yield Text("one ")
        await asyncio.sleep(0.2)
        yield Text("two")


class IgnoresCancel(Adapter):
    async def respond(self, context):
        yield Text("one ")
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0.2)
        yield Text("two")


class StartsOver(Correct):
    capabilities = Capabilities(continues_responses=True)


class Booking(Adapter):
    """Says two words and makes three calls. Subclasses change how it continues or counts."""

    capabilities = Capabilities(continues_responses=True)

    def words(self, progress):
        return [Text(word) for word in ["one ", "two "][len(progress.text.split()) :]]

    def calls(self, progress):
        return [FunctionCall("book", f"[{n}]") for n in range(len(progress.calls), 3)]

    def counted(self, words):
        return [chunk for word in words for chunk in (Usage(output_tokens=1), word)]

    async def respond(self, context):
        for chunk in self.counted(self.words(context.progress)) + self.calls(context.progress):
            yield chunk


class CountsAfterEachWord(Booking):
    def counted(self, words):
        return [chunk for word in words for chunk in (word, Usage(output_tokens=1))]


class CountsAllAtTheEnd(Booking):
    def counted(self, words):
        return [*words, Usage(input_tokens=5, output_tokens=2)] if words else []


class CountsItsPromptAgain(Booking):
    def counted(self, words):
        return [Usage(input_tokens=5), *super().counted(words)]


class CountsOnlyItsOwnPart(Booking):
    def counted(self, words):
        return [*words, Usage(output_tokens=len(words))]


class StopsAfterOneCall(Booking):
    def calls(self, progress):
        return [] if progress.calls else super().calls(progress)


class RepeatsItsCalls(Booking):
    def calls(self, progress):
        return [FunctionCall("book", f"[{n}]") for n in range(3)]


class CannotRestore(Correct):
    async def snapshot(self, context):
        return b"state"


class Counting(Adapter):
    async def on_open(self, context):
        context.session.state = 0

    async def respond(self, context):
        context.session.state += 1
        yield Text(f"turn {context.session.state}")

    async def snapshot(self, context):
        return b"%d" % context.session.state

    async def restore(self, context):
        context.session.state = int(context.snapshot)


class LosesState(Counting):
    async def restore(self, context):
        await self.on_open(context)


class KeepsStateInMemory(Counting):
    async def snapshot(self, context):
        self.saved = context.session.state
        return b"see self.saved"

    async def restore(self, context):
        context.session.state = self.saved


class IgnoresEarlyCancel(Adapter):
    async def respond(self, context):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0.2)
        yield Text("one")


class Oversized(CannotRestore):
    async def snapshot(self, context):
        return bytes(context.max_bytes + 1)


class Leaks(Correct):
    async def on_open(self, context):
        context.session.state = asyncio.create_task(asyncio.Event().wait())


class Blocks(Correct):
    blocked = False

    async def on_input(self, context):
        if not self.blocked:
            self.blocked = True
            time.sleep(0.6)


class NeverWakes(Correct):
    async def wake(self, context):
        raise MemoryError("taken")


class Greets(Correct):
    once = "greeting"

    async def on_open(self, context):
        context.session.create_response(text="Hello", once=self.once)


class GreetsAgain(Greets):
    once = None


class NotesAgain(Correct):
    async def on_open(self, context):
        id = f"note_{len(context.session.conversation)}"
        context.session.add_item(Item(id=id, role="system", modality="text", text="A regular"))


async def failures(kind):
    checks = Checks(kind, LoadContext(model="m", slots=2), Audio(noise(14_400), FORMAT), 30)
    return {found.check: found.detail async for found in checks.run() if not found.ok}


@pytest.mark.parametrize(
    "kind",
    [
        *(Echo, Parrot, Correct, Counting, Greets),
        *(Booking, CountsAfterEachWord, CountsAllAtTheEnd, CountsItsPromptAgain),
    ],
)
async def test_a_correct_adapter_passes(kind):
    assert await failures(kind) == {}


@pytest.mark.parametrize(
    ("kind", "check", "cause"),
    [
        (IgnoresCancel, "cancel", "continued after it was cancelled"),
        (IgnoresEarlyCancel, "cancel", "continued after it was cancelled"),
        (LosesState, "snapshot", "different text"),
        (KeepsStateInMemory, "snapshot", "AttributeError"),
        (StartsOver, "takeover", "different text"),
        (StopsAfterOneCall, "takeover", "after its first tool call has different tool calls"),
        (RepeatsItsCalls, "takeover", "after its first tool call has different tool calls"),
        (CountsOnlyItsOwnPart, "takeover", "1 output tokens instead of 2"),
        (CannotRestore, "snapshot", "no restore"),
        (Oversized, "snapshot", "the limit is 1048576"),
        (GreetsAgain, "actions", "a takeover repeats a response"),
        (NotesAgain, "actions", "a takeover repeats an item"),
        (Leaks, "close", "outlived its on_close"),
        (Blocks, "event loop", "move the work to a thread"),
        (NeverWakes, "sleep", "MemoryError: taken"),
    ],
)
async def test_each_fault_is_reported_by_its_check(kind, check, cause):
    assert cause in (await failures(kind))[check]


async def test_the_exit_status_reflects_the_result(tmp_path):
    (tmp_path / "mute.py").write_text(
        "from stayline import Adapter\n"
        "class Mute(Adapter):\n"
        "    async def respond(self, context):\n"
        "        yield 'words'\n"
    )
    good, bad = await asyncio.gather(
        stayline("check-adapter", "echo"), stayline("check-adapter", "mute:Mute", cwd=tmp_path)
    )
    assert (good.status, bad.status) == (0, 1)
    assert "FAILED  respond     TypeError: respond yields Audio, Text" in bad.out
