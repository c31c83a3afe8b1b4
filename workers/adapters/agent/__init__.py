"""Runs a `stayline.Agent` on the `voice` adapter."""

from workers.adapters.agent.adapter import AgentVoice

__all__ = ["AgentVoice"]
