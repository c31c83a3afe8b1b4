"""The chat step's benchmark."""

import sys

import pytest

from bench.environments import ROOT
from bench.gpu.search import MAX_CALLS, try_loads
from tests.support.command import run


@pytest.mark.parametrize("capacity", [0, 1, 3, 8, 100, 700, 5000])
def test_the_search_comes_within_an_eighth_of_the_capacity(capacity):
    waits = try_loads(lambda calls: calls, deadline=capacity)
    held = max((calls for calls, wait in waits.items() if wait <= capacity), default=0)
    assert held * 9 / 8 >= min(capacity, MAX_CALLS)
    assert len(waits) <= 14


@pytest.mark.download
@pytest.mark.manual
@pytest.mark.timeout(600)
async def test_every_system_gets_a_figure():
    options = ["--shape=tiny", "--tokens=50", "--rows=2", "--deadline-ms=1"]
    result = await run(sys.executable, "-m", "bench.gpu", *options, cwd=ROOT)
    assert result.status == 0, result.err
    (row,) = [line.split() for line in result.out.splitlines() if line.startswith("2 ")][:1]
    assert len([float(figure) for figure in row[2:]]) >= 3
    assert "transformers used the attention `" in result.out
    assert "calls get their first sentence" in result.out
