"""Measures how loud audio is."""

import math

import numpy as np


def levels_of(pcm16: bytes, window: int) -> list[float]:
    """Return the level in dBFS of each `window` samples, without any constant offset."""
    samples = np.frombuffer(pcm16, "<i2").reshape(-1, window).astype(np.float64)
    sums = zip(np.vecdot(samples, samples).tolist(), samples.sum(1).tolist(), strict=True)
    scale = window * 32768**2
    return [10 * math.log10((squares - sum**2 / window) / scale + 1e-10) for squares, sum in sums]
