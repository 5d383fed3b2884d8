"""Datasets of speech and of noise."""

import numpy as np

import shardpipe as sp


def prepare(folder):
    rng = np.random.default_rng(0)
    for name in ("speech", "noise"):
        clips = (rng.uniform(-0.3, 0.3, 8000 + 500 * n).astype(np.float32) for n in range(8))
        samples = (
            {"__key__": str(n), "audio": clip, "sample_rate": 16000, "text": "a cat"}
            for n, clip in enumerate(clips)
        )
        sp.write(samples, folder / name)
