"""Decides what goes into each batch. It has no thread and no clock."""

import heapq
from dataclasses import dataclass, field
from typing import Any, Generic

from msgspec.structs import replace

from stayline.engine._batch import (
    Batch,
    Exported,
    Failed,
    Input,
    NewRequest,
    Outcome,
    Result,
    RunningRequest,
    State,
)

MOST_UNREAD = 16


@dataclass(eq=False)
class Ticket(Generic[Input, State]):
    request: NewRequest[Input, State] | None
    """Let go of once the runner has it, since it may be large."""
    row: int = -1
    chunks: list[Input] = field(default_factory=list)
    paused: bool = False
    wants_input: bool = False
    unread: int = 0

    @property
    def may_run(self) -> bool:
        fed = bool(self.chunks) or not self.wants_input
        return fed and not self.paused and self.unread < MOST_UNREAD


class Scheduler(Generic[Input, State]):
    """First come, first served. A request keeps its row until it has ended."""

    def __init__(self, rows: int) -> None:
        self._free_rows = list(range(rows))
        self._queued: dict[str, Ticket[Input, State]] = {}
        self._admitted: dict[str, Ticket[Input, State]] = {}
        self._export: list[str] = []
        self._finished: list[str] = []
        self._aborted: list[str] = []

    def add(self, id: str, ticket: Ticket[Input, State]) -> None:
        self._queued[id] = ticket

    def export(self, id: str) -> bool:
        """Returns whether the runner still has that request."""
        if id in self._admitted:
            self._export.append(id)
        return id in self._admitted

    def settle(self, outcome: Outcome[Any, State]) -> None:
        if isinstance(outcome, Failed):
            # It may have left no state to export.
            self._export = [id for id in self._export if id != outcome.id]
            self.end(outcome.id, finished=False)
        elif isinstance(outcome, Result):
            if outcome.then == "finish":
                self.end(outcome.id, finished=True)
            elif (ticket := self._admitted.get(outcome.id)) is not None:
                ticket.unread += outcome.output is not None
                ticket.wants_input = outcome.then == "wait"
        elif not isinstance(outcome, Exported):
            raise TypeError(f"A step gives Result, Exported or Failed, not {outcome!r}")

    def end(self, id: str, *, finished: bool) -> None:
        self._queued.pop(id, None)
        if (ticket := self._admitted.pop(id, None)) is not None:
            heapq.heappush(self._free_rows, ticket.row)
            (self._finished if finished else self._aborted).append(id)

    @property
    def has_chores(self) -> bool:
        return bool(self._export or self._finished or self._aborted)

    @property
    def has_work(self) -> bool:
        return any(ticket.may_run for ticket in self._admitted.values()) or (
            bool(self._free_rows) and any(ticket.may_run for ticket in self._queued.values())
        )

    def next_batch(self, *, only_chores: bool, missed_beats: int = 0) -> Batch[Input, State]:
        running, waiting = [], []
        for id, ticket in self._admitted.items():
            if ticket.may_run and not only_chores:
                running.append(RunningRequest(id, tuple(ticket.chunks)))
                ticket.chunks, ticket.wants_input = [], False
            else:
                waiting.append(id)
        batch = Batch(
            export=tuple(self._export),
            finished=tuple(self._finished),
            aborted=tuple(self._aborted),
            new=() if only_chores else self._admit(),
            running=tuple(running),
            waiting=tuple(waiting),
            missed_beats=missed_beats,
        )
        self._export, self._finished, self._aborted = [], [], []
        return batch

    def _admit(self) -> tuple[NewRequest[Input, State], ...]:
        new = []
        for id, ticket in list(self._queued.items()):
            if self._free_rows and ticket.may_run and ticket.request is not None:
                ticket.row = heapq.heappop(self._free_rows)
                new.append(replace(ticket.request, row=ticket.row))
                self._admitted[id], ticket.request = self._queued.pop(id), None
        return tuple(new)
