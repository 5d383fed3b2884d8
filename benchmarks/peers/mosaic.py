"""Mosaic streaming: uncompressed MDS shards, read in place."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from benchmarks.peers import Task, kept
from benchmarks.workloads import Epochs

NEEDS = ("streaming",)


def write(task: Task, corpus: Path, out: Path) -> None:
    """Write with `MDSWriter`, in its default shards of 64 MB."""
    import streaming

    columns = {
        name: f"ndarray:{value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        for name, value in next(iter(task.records(corpus))).items()
    }
    with streaming.MDSWriter(out=str(out), columns=columns) as writer:
        for record in task.records(corpus):
            writer.write(record)


def open_loader(task: Task, folder: Path, workers: int) -> Epochs:
    """Read `StreamingDataset` through a `DataLoader`."""
    import streaming
    from torch.utils.data import DataLoader

    dataset = streaming.StreamingDataset(
        local=str(folder), shuffle=True, batch_size=task.batch_size
    )
    loader = DataLoader(dataset, task.batch_size, collate_fn=task.batcher(), **kept(workers))
    return lambda epoch: loader
