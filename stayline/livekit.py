"""Starts a LiveKit agent's session in a Stayline worker. It needs the extra `livekit`."""

from typing import Any

from livekit.agents import Agent, AgentSession, JobContext, get_job_context

__all__ = ["StaylineJobContext", "start"]


class StaylineJobContext(JobContext):
    """The entry point's argument. `job.id` is the call's id, and `job.metadata` is JSON."""

    state: dict[str, Any]
    """The agent's own state, as JSON values. The agent on the next worker gets it back."""
    is_resumed: bool
    """Whether the call began on another worker."""
    has_moved: bool = False
    """Whether the job was shut down because another worker continues the call."""

    async def start_session(self, session: AgentSession, agent: Agent, **options: Any) -> Any:
        raise NotImplementedError


async def start(session: AgentSession, agent: Agent, **options: Any) -> Any:
    """Call this in place of `session.start`. Outside Stayline, it only calls that method."""
    if isinstance(context := get_job_context(required=False), StaylineJobContext):
        return await context.start_session(session, agent, **options)
    return await session.start(agent, **options)
