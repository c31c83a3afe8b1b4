"""Audio whose every byte, or whose pitch, a test can check."""

import random

import numpy as np


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def tone(hertz, rate, seconds):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def as_pcm16(samples):
    return (samples * 32767).astype("<i2").tobytes()


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)
