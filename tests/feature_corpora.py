"""Pickled feature arrays, pairs that name their segments, and what those must give."""

import json
import os
import pickle

import numpy as np

import shardpipe as sp

SIZE, WIDTH = 8, 6


def mels(count=12, width=WIDTH, seed=0):
    rng = np.random.default_rng(seed)
    return {
        f"p{225 + n}_001.wav": rng.standard_normal((SIZE + n, width), np.float32)
        for n in range(count)
    }


def draw_pairs(arrays, count=50):
    rng = np.random.default_rng(1)
    names = rng.choice(list(arrays), count).tolist()
    return [[name, int(rng.integers(len(arrays[name]) - SIZE + 1))] for name in names]


def dump(path, value, protocol=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def expected_batch(arrays, pairs, frame_size):
    items = [arrays[name][start : start + SIZE] for name, start in pairs]
    out = np.empty((len(items), frame_size * WIDTH, SIZE // frame_size), np.float32)
    for b, k, d, j in np.ndindex(len(items), frame_size, WIDTH, SIZE // frame_size):
        out[b, k * WIDTH + d, j] = items[b][j * frame_size + k, d]
    return out.tolist()


def assert_items(data, arrays, pairs):
    wanted = [(name, arrays[name][start : start + SIZE].tolist()) for name, start in pairs]
    assert [(each["__key__"], each["features"].tolist()) for each in data] == wanted


def pickle_converter(run_cli, folder):
    """A function that converts a value, and perhaps pairs, to `folder / out`; it returns stderr."""

    def run(value, pairs=None, *options, out="out", status=0):
        source = value if isinstance(value, os.PathLike) else dump(folder / "set.pkl", value)
        if pairs is not None:
            (folder / "pairs.json").write_text(
                pairs if isinstance(pairs, str) else json.dumps(pairs)
            )
            options += "--index", folder / "pairs.json", "--segment-size", SIZE
        command = "convert", "pickle", source, folder / out, "--shard-size", "4kB"
        return " ".join(run_cli(*command, *options, status=status).split())

    return run


def converted_segments(convert, folder):
    """A dataset of segments in `folder`/out, with its arrays and its pairs."""
    arrays = mels()
    pairs = draw_pairs(arrays)
    convert(arrays, pairs)
    return sp.open(folder / "out"), arrays, pairs
