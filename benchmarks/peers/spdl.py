"""SPDL: a pipeline of threads over the files, with the other peers' decoders."""

from __future__ import annotations

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.peers import Task
from benchmarks.workloads import Epochs

NEEDS = ("spdl.pipeline",)


def open_loader(task: Task, folder: Path, workers: int) -> Epochs:
    """Load in `workers` threads, and collate in one more."""
    import torch
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(1)
    samples = task.samples(folder)

    def batches(epoch: int) -> Iterator[Any]:
        pipeline = (
            PipelineBuilder()
            .add_source(random.Random(epoch).sample(range(len(samples)), len(samples)))
            .pipe(samples.__getitem__, concurrency=workers)
            .aggregate(task.batch_size)
            .pipe(task.collate)
            .add_sink(3)
            .build(num_threads=workers + 1)
        )
        with pipeline.auto_stop():
            yield from pipeline

    return batches
