"""Commands that wait for their turn. The gateway bounds them: it stops reading at 16 MiB."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Callable

from workers.dialects.commands import Command, Interruption, read_command

_PATIENCE = 0.02
_MOST_PASSING = 8
_LONGEST_INTERRUPTION = 1024
_MAY_INTERRUPT = re.compile("cancel|clear|barge_in")


class Inbox:
    """An interruption that is kept waiting is offered to `on_stuck`, again and again, so that it
    stops the model even while the command loop is blocked."""

    def __init__(self, dialect: str) -> None:
        self._dialect = dialect
        self.on_stuck: Callable[[int, Interruption], None] = lambda number, event: None
        self.interrupted_at = 0.0
        """When the last interruption came."""
        self._closed = False
        self._changed = asyncio.Event()
        self._commands: deque[tuple[int, str]] = deque()
        self._next: Command | None = None
        self._interruptions: deque[tuple[int, Interruption]] = deque(maxlen=_MOST_PASSING)
        self._timer: asyncio.TimerHandle | None = None

    def __bool__(self) -> bool:
        return bool(self._commands)

    @property
    def waiting_bytes(self) -> int:
        return sum(len(entry) for _, entry in self._commands)

    def deliver(self, first: int, entries: list[str]) -> None:
        if self._closed:
            return
        for number, entry in enumerate(entries, first):
            self._commands.append((number, entry))
            if len(entry) <= _LONGEST_INTERRUPTION and _MAY_INTERRUPT.search(entry):
                event = read_command(number, entry, self._dialect).event
                if isinstance(event, Interruption):
                    self._interruptions.append((number, event))
                    self.interrupted_at = time.monotonic()
                    self._watch()
        self.wake()

    def wake(self) -> None:
        self._changed.set()

    async def wait(self) -> None:
        """Wait for a command or a `wake`. One that came since the last wait counts."""
        await self._changed.wait()
        self._changed.clear()

    def peek(self) -> Command:
        """Commands are parsed only now, since text is far smaller than what it becomes."""
        self._next = self._next or read_command(*self._commands[0], self._dialect)
        return self._next

    def take(self) -> Command:
        command, self._next = self.peek(), None
        self._commands.popleft()
        if self._interruptions and self._interruptions[0][0] == command.number:
            self._interruptions.popleft()
        return command

    def close(self) -> None:
        self._closed = True
        self._commands.clear()
        self._interruptions.clear()
        self.wake()

    def _watch(self) -> None:
        if self._timer is None and self._interruptions:
            self._timer = asyncio.get_running_loop().call_later(_PATIENCE, self._let_pass)

    def _let_pass(self) -> None:
        self._timer = None
        for number, event in self._interruptions:
            self.on_stuck(number, event)
        self._watch()
