"""Hugging Face `datasets`: mapped Arrow files under a `DataLoader`."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import Task, map_style
from benchmarks.workloads import Epochs

NEEDS = ("datasets",)


def write(task: Task, corpus: Path, out: Path) -> None:
    """Build the table from a generator, and save it."""
    import datasets

    def feature(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return datasets.Value("string" if isinstance(value, str) else "binary")
        if value.ndim == 2:
            return datasets.Array2D(value.shape, value.dtype.name)
        return datasets.List(datasets.Value(value.dtype.name))

    first = next(iter(task.records(corpus)))
    with tempfile.TemporaryDirectory(dir=out.parent) as cache:
        datasets.Dataset.from_generator(
            lambda: task.records(corpus),
            datasets.Features({name: feature(value) for name, value in first.items()}),
            cache_dir=cache,
            fingerprint="benchmark",
        ).save_to_disk(out)


def open_loader(task: Task, folder: Path, workers: int) -> Epochs:
    """Fetch a batch of rows at a time, with arrays as NumPy's and not as lists."""
    import datasets

    table = datasets.load_from_disk(folder)
    if np.ndarray in task.fields.values():
        table = table.with_format("numpy")
    return map_style.shuffled(table, task.batch_size, task.batcher(), workers)
