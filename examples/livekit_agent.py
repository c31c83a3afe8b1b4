"""A LiveKit agent for pizza orders: stayline dev --adapter livekit -o agent=livekit_agent.py"""

from livekit.agents import (
    Agent,
    AgentServer,
    AgentSession,
    JobContext,
    RunContext,
    function_tool,
    get_job_context,
)
from livekit.plugins import openai

import stayline.livekit

INSTRUCTIONS = "You take pizza orders by phone. Be brief. When the caller is done, end the call."

server = AgentServer()


class Pizzeria(Agent):
    def __init__(self) -> None:
        super().__init__(instructions=INSTRUCTIONS)

    async def on_enter(self) -> None:
        self.session.say("Hello, which pizza would you like?")

    @function_tool
    async def add_pizza(self, topping: str) -> str:
        """Add a pizza to the order.

        Args:
            topping: What goes on the pizza.
        """
        order = get_job_context().state.setdefault("order", [])
        order.append(topping)
        return f"The order is now: {', '.join(order)}"

    @function_tool
    async def end_call(self, context: RunContext) -> None:
        """Say goodbye and hang up."""
        context.session.say("Thank you. Goodbye!")
        context.session.shutdown()


@server.rtc_session()
async def entrypoint(ctx: JobContext) -> None:
    session = AgentSession(stt=openai.STT(), llm=openai.LLM(), tts=openai.TTS())
    await stayline.livekit.start(session, Pizzeria(), room=ctx.room)
