"""Speech to text, a chat model and text to speech, one after the other."""

from stayline import StaylineError

try:
    from workers.adapters.voice.adapter import Voice
except ModuleNotFoundError as error:
    raise StaylineError(
        "invalid_adapter",
        f"The voice adapter needs {error.name}: install Stayline with its extra `voice`",
    ) from None

__all__ = ["Voice"]
