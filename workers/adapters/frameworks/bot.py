"""The interface that each framework implements for one call."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from stayline import Audio, Item


class Bot(ABC):
    """One call's run of the user's bot. It reports what the bot does to its `Call`."""

    is_text_only = False

    @abstractmethod
    async def run(self) -> None:
        """Run the user's code until the bot has ended."""

    @abstractmethod
    async def wait_until_started(self) -> None:
        """Return when the bot can take input. A resumed bot has its history back by then."""

    @abstractmethod
    async def stop(self, *, has_moved: bool) -> None:
        """Make `run` return."""

    @abstractmethod
    async def hear(self, audio: Audio) -> None: ...

    @abstractmethod
    async def add(self, items: Sequence[Item]) -> None:
        """Append items to the bot's context, without running the model."""

    @abstractmethod
    async def reply(self, instructions: str | None = None) -> None:
        """Run the model on the context."""

    @abstractmethod
    async def say(self, text: str) -> None: ...

    @abstractmethod
    async def interrupt(self) -> None:
        """Stop the current answer. None of its output may follow the return."""

    @abstractmethod
    async def set_text_only(self, is_text_only: bool) -> None: ...

    @abstractmethod
    async def end(self) -> None:
        """End the bot once it has finished its answers."""

    @abstractmethod
    def context(self) -> object | None:
        """Return the context as plain values, or `None` while it lacks something that was reported.

        A framework adds an answer or a tool's result to its context only some time later.
        """

    @property
    @abstractmethod
    def is_thinking(self) -> bool:
        """Whether the bot is going to answer, but has no output for that answer yet."""

    @property
    @abstractmethod
    def unsaid(self) -> str:
        """The text that the bot has ready to say, beyond what it has reported as output."""
