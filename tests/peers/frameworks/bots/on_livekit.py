import json
import sys

import common
from livekit.agents import Agent, AgentServer, AgentSession, function_tool, get_job_context
from livekit.agents.beta.tools import EndCallTool
from livekit.plugins import openai

import stayline.livekit


def load(process):
    process.userdata["loads"] = process.userdata.get("loads", 0) + 1


server = AgentServer(setup_fnc=load)


class Manager(Agent):
    def __init__(self, chat_ctx=None):
        super().__init__(
            instructions="You are the manager.",
            chat_ctx=chat_ctx,
            tools=[EndCallTool(end_instructions="Have a very good evening")],
        )

    async def on_enter(self):
        self.session.say("The manager speaking.")


class Host(Agent):
    def __init__(self):
        super().__init__(instructions=common.INSTRUCTIONS)

    @function_tool
    async def book(self, name: str):
        """Book a table."""
        return await common.book(get_job_context().state, name)

    @function_tool
    async def count_resources(self):
        """Count resources."""
        return await common.count_resources()

    @function_tool
    async def get_manager(self):
        """Hand the call to the manager."""
        return Manager(self.chat_ctx)

    @function_tool
    async def quit(self):
        """Exit."""
        sys.exit("No database")

    @function_tool
    async def end_call(self):
        """Hang up."""
        self.session.say(common.GOODBYE)
        self.session.shutdown()


async def note_end(ctx):
    await common.tell_test(ended=ctx.job.id)


@server.rtc_session(on_session_end=note_end)
async def answer_call(ctx):
    async def note_move(reason):
        if ctx.has_moved:
            print("The call has moved", file=sys.stderr)

    assert ctx.proc.userdata["loads"] == 1
    await ctx.connect()
    caller = await ctx.wait_for_participant()
    assert caller.attributes == json.loads(ctx.job.metadata)
    if failure := caller.attributes.get("failure"):
        raise ValueError(failure)
    ctx.add_shutdown_callback(note_move)
    session = AgentSession(
        stt=openai.STT(**common.STT),
        llm=openai.LLM(**common.LLM),
        tts=openai.TTS(),
        aec_warmup_duration=0,
        session_close_transcript_timeout=0,
    )
    await stayline.livekit.start(session, Host(), room=ctx.room)
    await session.generate_reply(instructions="Greet")
