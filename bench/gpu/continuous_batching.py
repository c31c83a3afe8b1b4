"""Times the decode step of transformers' own continuous batching."""

import math
import random

import torch
import transformers
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from bench.gpu.job import STEPS, WARM_UP_STEPS, Figures, Job

_PREFILL_TOKENS = 512
_PAGE_TOKENS = 256


def measure(job: Job) -> Figures:
    transformers.logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(job.folder, dtype="auto").to(job.device)
    figures = Figures()

    def note_attention(*_: object) -> None:
        figures.attention = model.config._attn_implementation

    model.register_forward_pre_hook(note_attention)
    figures.decode = {rows: _step(model, rows, job.tokens) for rows in job.rows}
    return figures


def _step(model: torch.nn.Module, rows: int, tokens: int) -> float:
    # The first rows decode while the others are prefilled, so their answers must last longer.
    prefill_steps = math.ceil(rows * tokens / (_PREFILL_TOKENS - rows)) + 1
    length = max(tokens - WARM_UP_STEPS - STEPS - prefill_steps // 2, 1)
    answer = prefill_steps + WARM_UP_STEPS + STEPS + 1
    chance = random.Random(0)
    outputs = model.generate_batch(
        [chance.choices(range(model.config.vocab_size), k=length) for _ in range(rows)],
        GenerationConfig(max_new_tokens=answer, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            # The spare pages keep its scheduler from holding requests back.
            num_blocks=2 * rows * math.ceil((length + answer) / _PAGE_TOKENS) + 8,
            max_batch_tokens=_PREFILL_TOKENS,
        ),
        record_timestamps=True,
    )
    times = [output.timestamps or [] for output in outputs.values()]
    if [len(each) for each in times] != [answer] * rows:
        raise RuntimeError("transformers did not finish every request")
    # Time only steps in which every row decodes.
    last_to_start = max(times)[WARM_UP_STEPS:][: STEPS + 1]
    if last_to_start[-2] > min(each[-1] for each in times):
        raise RuntimeError("transformers did not run all rows together")
    return float(last_to_start[-1] - last_to_start[0]) / STEPS
