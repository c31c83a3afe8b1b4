"""Captures a function as one CUDA graph for each of a few input shapes, and replays the graphs."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import product

import torch

Shape = tuple[int, int]


def sizes(smallest: int, largest: int) -> list[int]:
    """Return `smallest` times 1, 2, 3, 4, 6, 8, 12, 16 and so on, ending with `largest`."""
    result, size = [], 1
    while size * smallest < largest:
        result.append(size * smallest)
        size += 1 << max(size.bit_length() - 2, 0)
    return [*result, largest]


class Graphs:
    """Runs `function`, which maps a table of integers to one output row for each table row."""

    def __init__(
        self,
        function: Callable[[torch.Tensor], torch.Tensor],
        rows: list[int],
        columns: list[int],
        device: torch.device,
    ) -> None:
        """Capture every shape. This calls `function` with tables of zeros."""
        self._rows, self._columns = rows, columns
        self._input = torch.zeros(rows[-1] * columns[-1], dtype=torch.long, device=device)
        self._output = function(self._table((rows[-1], columns[0])))
        recorder = Recorder(device)
        # The largest shape comes first, so that the smaller shapes can reuse its memory.
        self._replays = {
            shape: recorder.record(partial(self._run, function, shape))
            for shape in product(reversed(rows), reversed(columns))
        }

    def _table(self, shape: Shape) -> torch.Tensor:
        return self._input[: shape[0] * shape[1]].view(shape)

    def _run(self, function: Callable[[torch.Tensor], torch.Tensor], shape: Shape) -> None:
        self._output[: shape[0]] = function(self._table(shape))

    def shape_for(self, rows: int, columns: int) -> Shape | None:
        """Return the smallest captured shape that is large enough, if there is one."""
        if rows > self._rows[-1] or columns > self._columns[-1]:
            return None
        height = self._rows[bisect_left(self._rows, rows)]
        return height, self._columns[bisect_left(self._columns, columns)]

    def replay(self, table: torch.Tensor) -> torch.Tensor:
        """Run the graph for the table's shape. The next replay overwrites the result."""
        self._table(table.shape).copy_(table)
        self._replays[tuple(table.shape)]()
        return self._output[: len(table)]


class Recorder:
    """Captures graphs that share their working memory, so they must not run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats the kernels of `work`, on the same addresses."""
        with torch.cuda.device(self._device):
            # Libraries set themselves up in their first call, which a graph must not contain.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                work()
            graph = torch.cuda.CUDAGraph()
            # With `thread_local`, other stages may use the device during the capture.
            with torch.cuda.graph(
                graph, self._memory, self._stream, capture_error_mode="thread_local"
            ):
                work()
        replay: Callable[[], None] = graph.replay
        return replay
