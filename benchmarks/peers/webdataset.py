"""webdataset: tar shards read in order, through a shuffle buffer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import Task, kept
from benchmarks.workloads import Epochs

NEEDS = ("webdataset",)


def write(task: Task, corpus: Path, out: Path) -> None:
    """Write with `ShardWriter`. A record's arrays make one member, which is fastest to read."""
    import webdataset

    arrays = _arrays(task)
    with webdataset.ShardWriter(str(out / "%06d.tar"), task.per_shard, verbose=0) as writer:
        for number, record in enumerate(task.records(corpus)):
            members = {"npy": np.stack([record[name] for name in arrays])} if arrays else record
            writer.write({"__key__": str(number), **members})


def batches(task: Task, shards: list[str]) -> Any:
    """Shuffled shards, a buffer of 1,000 undecoded samples, and batches made in the workers."""
    import webdataset

    dataset = webdataset.WebDataset(shards, shardshuffle=100, empty_check=False).shuffle(1000)
    decode = task.decoder()
    if arrays := _arrays(task):
        dataset = dataset.decode().map(lambda s: decode(dict(zip(arrays, s["npy"], strict=True))))
    else:
        dataset = dataset.map(decode)
    return dataset.batched(task.batch_size, collation_fn=task.collate)


def open_loader(task: Task, folder: Path, workers: int, **options: Any) -> Epochs:
    """Read through `WebLoader`."""
    import webdataset

    dataset = batches(task, sorted(map(str, folder.glob("*.tar"))))
    loader = webdataset.WebLoader(dataset, batch_size=None, **kept(workers), **options)
    return lambda epoch: loader


def _arrays(task: Task) -> list[str]:
    return [name for name, kind in task.fields.items() if kind is np.ndarray]
