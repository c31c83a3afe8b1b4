"""Measures how fast a device reads its memory."""

import time

import torch

_REPEATS = 10


def bytes_per_second(device: torch.device, size: int) -> float:
    """Return the best rate of several sums over `size` bytes, which should exceed every cache."""
    values, times = torch.ones(size // 4, dtype=torch.float32, device=device), []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        values.sum().item()
        times.append(time.perf_counter() - start)
    return size / min(times)
