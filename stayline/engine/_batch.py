"""What a runner is given at each step, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

Input = TypeVar("Input")
Output = TypeVar("Output")
State = TypeVar("State")


class Sampling(Struct, frozen=True, kw_only=True):
    max_tokens: int
    temperature: float = 0
    repetition_penalty: float = 1
    seed: int = 0


class Prompt(Struct, frozen=True, kw_only=True):
    """The input of a language model: tokens, or a tensor with one embedding in each row."""

    sampling: Sampling
    tokens: tuple[int, ...] = ()
    embeddings: Any = None
    written: tuple[int, ...] = ()
    """The start of the answer, if it is to go on from there."""


class NewRequest(Struct, Generic[Input, State], frozen=True, kw_only=True):
    id: str
    """The engine's own, which is never used twice."""
    client_id: str
    row: int
    """Its place in the batch, until it is freed."""
    input: Input
    """A `Prompt`, say, or whatever the previous stage passed on."""
    state: State | None = None
    """What an earlier request exported, to go on from."""


class RunningRequest(Struct, Generic[Input], frozen=True):
    id: str
    chunks: tuple[Input, ...] = ()
    """The input that was sent since its last step."""


class Batch(Struct, Generic[Input, State], frozen=True, kw_only=True):
    """Act on the fields in this order. A new request may have the row of one that is freed."""

    export: tuple[str, ...] = ()
    finished: tuple[str, ...] = ()
    aborted: tuple[str, ...] = ()
    """Those that failed are here too."""
    new: tuple[NewRequest[Input, State], ...] = ()
    running: tuple[RunningRequest[Input], ...] = ()
    waiting: tuple[str, ...] = ()
    """They keep their state and sit this step out, until input comes or their output is read."""
    missed_beats: int = 0
    """On a clock: how many steps were left out because the last one came late."""


class Result(Struct, Generic[Output], frozen=True):
    """A step's outcome for one request. A request that is given none runs on."""

    id: str
    output: Output | None = None
    then: Literal["run", "wait", "finish"] = "run"


class Exported(Struct, Generic[State], frozen=True):
    """The state is read on another thread, so later steps must not change it."""

    id: str
    state: State


class Failed(Struct, frozen=True):
    id: str
    error: Exception


Outcome = Result[Output] | Exported[State] | Failed


class Runner(ABC, Generic[Input, Output, State]):
    @abstractmethod
    def step(self, batch: Batch[Input, State]) -> Iterable[Outcome[Output, State]]:
        """Run one step, on the engine's thread.

        Report one request's error as `Failed`. An exception from here is the engine's death.
        """
