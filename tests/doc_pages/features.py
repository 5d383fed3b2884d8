"""A pickle of mel spectrograms, pairs that point into it, and its statistics."""

import json
import pickle

import numpy as np


def prepare(folder):
    arrays = {f"p225_{n:03d}.wav": np.ones((100 + 20 * n, 512), np.float32) for n in range(6)}
    statistics = {"mean": np.zeros(512, np.float32), "std": np.ones(512, np.float32)}
    (folder / "train.pkl").write_bytes(pickle.dumps(arrays))
    (folder / "attr.pkl").write_bytes(pickle.dumps(statistics))
    pairs = [["p225_005.wav", start] for start in range(64)]
    (folder / "train_samples_128.json").write_text(json.dumps(pairs))
