"""Speech to text, a chat model and text to speech, each on this worker or behind HTTP."""

from workers.adapters.voice.adapter import Voice

__all__ = ["Voice"]
