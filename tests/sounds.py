"""Noise, and datasets of given sounds."""

import numpy as np

import shardpipe as sp


def noise(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def clips(folder, *sounds, text="a", rate=16000):
    return sp.write(
        [{"audio": s.float(), "sample_rate": rate, "text": text} for s in sounds], folder
    )
