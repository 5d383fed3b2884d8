"""Measure the memory that converting and opening many pairs takes, and the size of the result."""

from __future__ import annotations

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SEGMENT_SIZE = 128
BUILD = "from benchmarks.pairs import build; build({folder!r}, {arrays}, {pairs})"
OPEN = "import shardpipe as sp; data = sp.open('out'); len(data)"
STEPS = {
    "open, and build data.index": f"{OPEN}; data.index",
    "import torch alone": "import torch",
    "open, plan and read 10 batches": f"{OPEN}; import itertools; list(map(len, itertools.islice("
    "sp.recipes.voice_conversion(data, train=True, batch_size=128), 10)))",
}


def build(folder: str, count: int, pairs: int) -> None:
    """Write `[T, 512]` arrays of 129 to 400 frames, and pairs drawn evenly from them."""
    import numpy as np

    rng = np.random.default_rng(0)
    lengths = rng.integers(SEGMENT_SIZE + 1, 401, count)
    names = [f"p{225 + n // 400}_{n % 400:03d}.wav" for n in range(count)]
    arrays = {n: rng.random((t, 512), np.float32) for n, t in zip(names, lengths, strict=True)}
    with open(Path(folder, "train.pkl"), "wb") as file:
        pickle.dump(arrays, file, 4)
    Path(folder, "bytes").write_text(str(sum(each.nbytes for each in arrays.values())))
    with open(Path(folder, "pairs.json"), "w") as file:
        for done in range(0, pairs, 100_000):
            rows = rng.integers(count, size=min(100_000, pairs - done))
            starts = rng.integers(lengths[rows] - SEGMENT_SIZE, endpoint=True)
            drawn = zip(rows.tolist(), starts.tolist(), strict=True)
            file.write(
                (", " if done else "[") + ", ".join(f'["{names[r]}", {s}]' for r, s in drawn)
            )
        file.write("]")


def measure(label: str, folder: Path, *arguments: str) -> None:
    """Run Python in a process of its own, and print its time and peak memory."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{label} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    print(f"{label:32} {wall:6.1f} s {cpu:6.1f} CPU s {peak / 1e6:7,.0f} MB at most", flush=True)


def main() -> None:
    """Build the corpus in a temporary folder, and print each step's cost."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=10_000_000)
    parser.add_argument("--arrays", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="shardpipe-pairs-") as name:
        folder = Path(name)
        # In another process, as a child's peak memory starts from its parent's.
        subprocess.run(
            [sys.executable, "-c", BUILD.format(folder=name, **vars(options))], check=True
        )
        arrays = int((folder / "bytes").read_text())
        print(f"{options.pairs:,} pairs of {options.arrays:,} arrays, {arrays / 1e6:,.0f} MB")
        convert = f"convert pickle train.pkl out --index pairs.json --segment-size {SEGMENT_SIZE}"
        measure("convert", folder, "-m", "shardpipe", *convert.split(), "--quiet")
        for label, code in STEPS.items():
            measure(label, folder, "-c", code)
        for label, pattern in (("shards", "*.tar"), ("whole dataset", "*")):
            size = sum(file.stat().st_size for file in (folder / "out").glob(pattern))
            print(f"{label}: {size / arrays:.3f} x the arrays")


if __name__ == "__main__":
    main()
