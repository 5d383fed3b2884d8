"""A map-style `DataLoader` over the corpus itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.peers import Task, kept
from benchmarks.workloads import Epochs

NEEDS = ()


class Lazy(Sequence[Any]):
    """A dataset that calls `load(*item)` when asked for a sample."""

    def __init__(self, items: Sequence[tuple[Any, ...]], load: Callable[..., Any]) -> None:
        self._items, self._load = items, load

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._load(*self._items[index])


def shuffled(dataset: Any, batch_size: int, collate: Callable[..., Any], workers: int) -> Epochs:
    """Read any map-style dataset in a new order each epoch."""
    from torch.utils.data import DataLoader

    loader = DataLoader(dataset, batch_size, shuffle=True, collate_fn=collate, **kept(workers))
    return lambda epoch: loader


def open_loader(task: Task, folder: Path, workers: int) -> Epochs:
    """Read the files, or what the task holds in memory."""
    return shuffled(task.samples(folder), task.batch_size, task.collate, workers)
