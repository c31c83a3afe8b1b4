"""A session's queue of commands. It is bounded, because the gateway stops reading at 16 MiB."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Callable

from broker.concurrency.wakeup import Wakeup
from broker.schema import pieces
from broker.schema.backends import StoredCommand
from broker.schema.entries import Decoded, LoggedAppend, size_of
from workers.dialects.commands import Command, Interruption, read_backend_command, read_command

LARGE_COMMAND = 2**14

_REPORT_DELAY = 0.02
_MAX_INTERRUPTIONS = 8
_MAX_INTERRUPTION_SIZE = 1024
_MAY_INTERRUPT = re.compile("cancel|clear|barge_in")


class Inbox:
    """Reports delayed interruptions, so that they stop the model even if the loop is blocked."""

    def __init__(self, dialect: str, received: int, on_error: Callable[[Exception], None]) -> None:
        self._dialect = dialect
        self._on_error = on_error
        self.on_interruption: Callable[[int, Interruption], None] = lambda number, event: None
        """Called repeatedly while an interruption waits in the queue."""
        self.try_append: Callable[[int, LoggedAppend], bool] = lambda number, event: False
        """Called with a frame of audio while the loop is idle. Returns whether it was applied."""
        self.should_hold: Callable[[int, list[Decoded]], bool] = lambda first, entries: False
        """Called with new entries while the loop is idle. Returns whether to wait for `release`."""
        self.interrupted_at = 0.0
        """When the last interruption arrived."""
        self._closed = False
        self._changed = Wakeup()
        self.wake, self.wait = self._changed.wake, self._changed.wait
        """`wait` returns after a command or a `wake`, including one since the previous wait."""
        self._commands: deque[tuple[int, Decoded | None]] = deque()
        self._received = received
        self._from_backends: deque[StoredCommand] = deque()
        self._is_inside_event = False
        """Whether the last command taken was a piece of a large event, and not its last."""
        self._held: list[tuple[int, list[Decoded]]] = []
        self._pieces: list[tuple[int, Decoded]] = []
        """The start of a large event, held back until its last piece arrives."""
        self._next_piece = 0
        self._next: Command | None = None
        self._interruptions: deque[tuple[int, Interruption]] = deque(maxlen=_MAX_INTERRUPTIONS)
        self._timer: asyncio.TimerHandle | None = None

    def __bool__(self) -> bool:
        return bool(self._commands) or self._is_backend_next()

    def _is_backend_next(self) -> bool:
        """A backend's command follows the caller's commands that Redis had stored before it."""
        if not self._from_backends or self._is_inside_event:
            return False
        taken = self._commands[0][0] - 1 if self._commands else self._received
        return self._from_backends[0].after <= taken

    def deliver_from_backends(self, commands: list[StoredCommand]) -> None:
        if not self._closed:
            self._from_backends += commands
            self.wake()

    @property
    def waiting_bytes(self) -> int:
        return sum(size_of(entry or "") for _, entry in (*self._commands, *self._pieces))

    def deliver(self, first: int, entries: list[Decoded]) -> None:
        if self._held or (self._is_idle() and self.should_hold(first, entries)):
            self._held.append((first, entries))
        else:
            self._accept(first, entries)

    def release(self) -> None:
        """Accept the entries that `should_hold` held back, and those that came after them."""
        held, self._held = self._held, []
        try:
            for first, entries in held:
                self._accept(first, entries)
        except Exception as error:
            self._on_error(error)

    def _is_idle(self) -> bool:
        # The loop is idle while it waits, and `wake` ends that at once.
        has_work = self._commands or self._pieces or self._from_backends
        return bool(self._changed.waiter) and not (has_work or self._closed)

    def _accept(self, first: int, entries: list[Decoded]) -> None:
        if self._closed:
            return
        self._received = first + len(entries) - 1
        for number, entry in enumerate(entries, first):
            if self._is_idle() and type(entry) is LoggedAppend and self.try_append(number, entry):
                continue
            self.wake()
            if self._collect_piece(number, entry):
                continue
            self._commands.append((number, entry))
            if isinstance(entry, str) and len(entry) <= _MAX_INTERRUPTION_SIZE:
                self._note_interruption(number, entry)

    def _note_interruption(self, number: int, entry: str) -> None:
        if _MAY_INTERRUPT.search(entry):
            event = read_command(number, entry, self._dialect).event
            if isinstance(event, Interruption):
                self._interruptions.append((number, event))
                self.interrupted_at = time.monotonic()
                self._start_timer()

    def _collect_piece(self, number: int, entry: Decoded) -> bool:
        """Return whether the entry is a piece. An event's pieces are queued with its last one."""
        header = pieces.header_of(entry) if isinstance(entry, str) else None
        piece = header.piece if header else None
        if self._pieces and (piece is None or piece.index != self._next_piece):
            # The gateway died before it had stored the rest. The client sends the event again.
            self._commands.append((self._pieces[-1][0], None))
            self._pieces = []
        if piece is not None:
            self._pieces.append((number, entry))
            self._next_piece = piece.index + 1
            if self._next_piece >= piece.count:
                self._commands += self._pieces
                self._pieces = []
        return piece is not None

    def peek(self) -> Command:
        """Return the next command. Parse it only now, because parsed commands use more memory."""
        is_backend = self._is_backend_next()
        if self._next is None or is_backend != (self._next.backend is not None):
            if is_backend:
                self._next = read_backend_command(self._from_backends[0])
            else:
                self._next = read_command(*self._commands[0], self._dialect)
        return self._next

    def take(self) -> Command:
        command, self._next = self.peek(), None
        if command.backend is not None:
            self._from_backends.popleft()
            return command
        self._commands.popleft()
        piece = command.header and command.header.piece
        self._is_inside_event = bool(piece and piece.index + 1 < piece.count and self._commands)
        if self._interruptions and self._interruptions[0][0] == command.number:
            self._interruptions.popleft()
        return command

    def close(self) -> None:
        self._closed = True
        self._commands.clear()
        self._pieces.clear()
        self._from_backends.clear()
        self._interruptions.clear()
        self.wake()

    def _start_timer(self) -> None:
        if self._timer is None and self._interruptions:
            self._timer = asyncio.get_running_loop().call_later(_REPORT_DELAY, self._report)

    def _report(self) -> None:
        self._timer = None
        try:
            for number, event in self._interruptions:
                self.on_interruption(number, event)
        except Exception as error:
            return self._on_error(error)
        self._start_timer()
