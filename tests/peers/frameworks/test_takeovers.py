"""A spoken call to a Pipecat bot or a LiveKit agent loses its worker at every stage of a turn."""

import asyncio
import signal
from contextlib import AsyncExitStack

import pytest

from tests.peers.frameworks.scene import GOODBYE, GREETING, SECONDS_A_LETTER, STORY, chat, text_of
from tests.support.adapters import FORMAT
from tests.support.openai_server import STALL
from tests.support.waiting import until
from workers.adapters.frameworks.recovery import LOST_TOOL_OUTPUT

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]


class Conversation:
    """One call, and the history that its next prompt must have."""

    def __init__(self, scene, caller, name):
        self.scene, self.caller, self.name = scene, caller, f"Call {name}"
        self.history = [("assistant", GREETING)]

    async def begin(self):
        await self.caller.hears(GREETING)
        await self.caller.type(self.name)
        self.history.append(("user", self.name))
        await self.hears(f"You said {self.name}.")

    def speak(self, text, *tool):
        self.caller.speak(text)
        self.history += [("user", text), *zip(("call", "tool"), tool, strict=False)]

    async def hears(self, answer):
        await self.caller.hears(answer[-9:])
        assert self.scene.prompt(self.name) == self.history
        self.history.append(("assistant", answer))

    def check_nothing_was_repeated(self):
        answers = [text for role, text in self.history if role == "assistant"]
        assert " ".join(self.caller.answers) == " ".join(answers)
        turns = [text for role, text in self.history if role == "user"]
        assert self.caller.transcripts == [t for t in turns if t not in (self.name, "Typed")]
        expected_seconds = len("".join(answers)) * SECONDS_A_LETTER
        assert abs(self.caller.audio_seconds - expected_seconds) < 0.6
        texts = list(map(text_of, self.scene.messages(self.name)))
        assert (texts.count("You take bookings."), texts.count("Greet") <= 1) == (1, True)
        assert not self.caller.is_closed


@pytest.mark.parametrize("fault", ["SIGKILL", pytest.param("SIGTERM", marks=pytest.mark.manual)])
async def test_calls_at_every_stage_of_a_turn_survive_the_loss_of_their_worker(scene, stack, fault):
    async def conversation(name):
        call = Conversation(scene, await calls.enter_async_context(scene.call(gateway)), name)
        await call.begin()
        return call

    server, (gateway, first) = scene.server, await asyncio.gather(stack.gateway(), scene.worker())
    async with AsyncExitStack() as calls:
        everyone = [await conversation(name) for name in "ABCDE"]
        idle, in_tool, thinking, answering, speaking = everyone
        second = asyncio.create_task(scene.worker())
        for call in (idle, in_tool):
            call.speak("Use book", "book", "Booking 1")
        await idle.hears("Done: Booking 1.")
        await in_tool.hears("Done: Booking 1.")
        server.script["notes"].append(STALL)
        in_tool.speak("Use book", "book", LOST_TOOL_OUTPUT)
        await until(lambda: not server.script["notes"])
        server.script["completions"].append(STALL)
        thinking.speak("Think")
        await until(lambda: thinking.caller.transcripts and not server.script["completions"])
        second = await second
        if scene.framework == "pipecat":
            # Its transport learns of a sentence only once the earlier ones have been synthesized.
            scene.stalled_sentence = "One winter"
        answering.speak("Story")
        await until(lambda: answering.caller.transcripts and not scene.stalled_sentence)
        speaking.speak("Hello")
        await until(lambda: len(speaking.caller.unsent) < FORMAT.byte_count(1))
        assert STORY.startswith(answering.caller.answers[-1])
        assert answering.caller.answers[-1] != STORY
        first.process.signal(signal.Signals[fault])
        await idle.caller.type("Typed")
        idle.history.append(("user", "Typed"))

        await idle.hears("You said Typed.")
        await in_tool.hears("It was cut off.")
        await thinking.hears("You said Think.")
        await answering.hears(STORY)
        await speaking.hears("You said Hello.")
        third = asyncio.create_task(scene.worker())
        # The state has the bookings that finished, and not the one that was cut off.
        for call in everyone:
            call.speak("Use book", "book", f"Booking {2 if call in (idle, in_tool) else 1}")
        for call in everyone:
            await call.hears(f"Done: {call.history[-1][1]}.")

        await third
        answering.speak("Story")
        await until(lambda: "fox" in answering.caller.answers[-1])
        # A bot's own runner would take this signal over.
        second.process.signal(signal.SIGINT)
        assert await second.process.wait() == 0
        assert list(second.process.lines).count("The call has moved") == 5
        await answering.hears(STORY)
        for call in everyone:
            call.speak("Goodbye")
        for call in everyone:
            await call.hears("You said Goodbye.")
            call.check_nothing_was_repeated()
        assert (len(scene.notes("book")), scene.notes("ended")) == (8, [])


@pytest.mark.manual
async def test_a_goodbye_and_its_hang_up_survive_a_kill(scene, stack, store):
    gateway, *_ = await asyncio.gather(stack.gateway(), scene.worker(), scene.worker())
    async with scene.call(gateway) as caller:
        await caller.hears(GREETING)
        worker = await scene.worker_of(caller)
        await caller.type("Use end_call")
        await until(lambda: caller.answers[1:])
        worker.signal(signal.SIGKILL)
        await until(lambda: caller.is_closed)
        assert " ".join(caller.answers[1:]) == GOODBYE
        assert (await store.lease(caller.id)).reason == "agent_hangup"


@pytest.mark.parametrize("framework", ["pipecat"])
async def test_an_answer_with_word_timestamps_and_a_mixer_continues_after_a_kill(scene, stack):
    gateway, *_ = await asyncio.gather(stack.gateway(), scene.worker(), scene.worker())
    async with scene.call(gateway, metadata={"timestamps": "on"}) as caller:
        await caller.hears(GREETING)
        worker = await scene.worker_of(caller)
        await caller.type("Story")
        await until(lambda: "night" in caller.answers[-1])
        await worker.kill()
        await caller.hears("until spring.")
        caller.speak("Thanks")
        await caller.hears("You said Thanks.")
        assert (" ".join(caller.answers[1:3]), len(caller.all("response.done"))) == (STORY, 4)
        assert scene.prompt()[1:] == [("user", "Story"), ("assistant", STORY), ("user", "Thanks")]


@pytest.mark.parametrize("framework", ["pipecat"])
async def test_an_answer_that_waits_behind_a_filler_is_said_once_after_a_kill(scene, stack):
    filler = "Let me think about that" + ", just a moment" * 8 + "."
    gateway, *_ = await asyncio.gather(stack.gateway(), scene.worker(), scene.worker())
    async with scene.call(gateway, metadata={"filler": filler}) as caller:
        await caller.hears(GREETING)
        worker = await scene.worker_of(caller)
        scene.server.chat = lambda _: chat({"messages": [{"role": "user", "content": "Story"}]})
        scene.stalled_sentence = "Every night"
        await caller.type("Story")
        await until(lambda: "moment" in caller.answers[-1] and not scene.stalled_sentence)
        await worker.kill()
        await until(lambda: len(scene.server.asked["completions"]) == 3)
        await caller.hears("until spring.")
        assert " ".join(caller.answers[1:]) == f"{filler} {STORY}"


@pytest.mark.manual
@pytest.mark.parametrize("framework", ["livekit"])
async def test_the_agent_that_a_call_was_handed_to_continues_it(scene, stack):
    gateway, *_ = await asyncio.gather(stack.gateway(), scene.worker(), scene.worker())
    async with scene.call(gateway) as caller:
        await caller.hears(GREETING)
        await caller.type("Use get_manager")
        await caller.hears("The manager speaking.")
        await (await scene.worker_of(caller)).kill()
        await caller.type("Hello")
        await caller.hears("You said Hello.")
        assert caller.answers == [GREETING, "The manager speaking.", "You said Hello."]
        first, *_ = scene.messages()
        assert text_of(first) == "You are the manager."
        said = [text for role, text in scene.prompt() if role in ("user", "assistant")]
        assert said == [GREETING, "Use get_manager", "The manager speaking.", "Hello"]

        # The manager hangs up with LiveKit's own tool, after a long goodbye.
        await scene.worker()
        worker = await scene.worker_of(caller)
        await caller.type("Use end_call")
        await until(lambda: caller.answers[3:])
        await worker.kill()
        await until(lambda: caller.is_closed)
        assert " ".join(caller.answers[3:]) == "Done: Have a very good evening."
