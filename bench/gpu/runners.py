"""Puts today's runner, or the release's, under each load of a job."""

from functools import partial

import torch

from bench.gpu import loads
from bench.gpu.calls import Calls
from bench.gpu.job import CHURN_ROWS, STEPS, WARM_UP_STEPS, Figures, Job
from bench.gpu.search import try_loads
from workers.adapters.voice.local.chat_runner import ChatRunner
from workers.adapters.voice.local.language_model import LanguageModel

# Room for a question, an answer and the release's spare columns.
_TURN_TOKENS = 128
_GRAPH_ROWS = 128


def measure(job: Job) -> Figures:
    model = LanguageModel(job.folder, torch.device(job.device), "auto")
    row_tokens = job.tokens + _TURN_TOKENS
    budget = max([2 * CHURN_ROWS, *job.rows]) * row_tokens
    if job.calls:
        from workers.adapters.voice.local.chat import budget_bytes

        budget = max(budget, budget_bytes(model, None) // model.token_bytes)
    runner = ChatRunner(model, budget)
    if job.system == "graphs":
        # A worker's graphs go up to its context, so their sizes are not fitted to the load.
        runner.capture_graphs(max([_GRAPH_ROWS, *job.rows]), 1 << row_tokens.bit_length())
    calls = Calls(model, runner, history=job.tokens - WARM_UP_STEPS - STEPS)
    figures = Figures(decode={rows: loads.steady_step(calls, rows) for rows in job.rows})
    if job.churn:
        figures.churn = loads.churn_step(calls)
    if job.calls:
        wait_with = partial(loads.first_sentence_p95, calls, deadline=job.deadline)
        figures.first_sentence = try_loads(wait_with, job.deadline)
    return figures
