"""litdata: `optimize` into chunks of 64 MB, read by `StreamingDataLoader`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.peers import Record, Task, kept
from benchmarks.workloads import Epochs

NEEDS = ("litdata",)


def write(task: Task, corpus: Path, out: Path) -> None:
    """Write in one worker, as the other peers do."""
    import litdata

    with tempfile.TemporaryDirectory(dir=out.parent) as cache:
        # `optimize` empties these folders, which by default it shares with other programs.
        os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = f"{cache}/chunks"
        os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = f"{cache}/data"
        litdata.optimize(
            partial(_records, task.records, corpus),
            [0],
            output_dir=str(out),
            chunk_bytes="64MB",
            num_workers=1,
            verbose=False,
        )


def open_loader(task: Task, folder: Path | str, workers: int, **options: Any) -> Epochs:
    """Read a folder in place, or a URL. `options` are those of `StreamingDataset`."""
    import litdata

    if "features" in task.fields:  # Decoding 256 large arrays at once is slower than one by one.
        options["batch_decode"] = 0
    loader = litdata.StreamingDataLoader(
        litdata.StreamingDataset(str(folder), shuffle=True, **options),
        batch_size=task.batch_size,
        collate_fn=task.batcher(),
        **kept(workers),
    )
    return lambda epoch: loader


def _records(read: Callable[[Path], Iterable[Record]], corpus: Path, _: int) -> Iterator[Record]:
    yield from read(corpus)
