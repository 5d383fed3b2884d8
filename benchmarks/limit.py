"""The machine's limit: kernels alone, on data in memory, with nothing handed over."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardpipe.system import become_worker


class Limit:
    """Workers that run `kernels` on the items, round and round, and drop the results.

    An epoch yields the number of samples in each finished task in place of a batch.
    """

    def __init__(
        self,
        items: Sequence[Any],
        kernels: Callable[[Any], Any],
        collate: Callable[[list[Any]], Any],
        workers: int,
        *,
        items_per_task: int,
        samples: Callable[[Any], int] = lambda item: 1,
    ) -> None:
        """`samples` counts those in an item. `collate` serves the check, and is never timed."""
        self._tasks = [items[i : i + items_per_task] for i in range(0, len(items), items_per_task)]
        self._sizes = [sum(map(samples, task)) for task in self._tasks]
        self._kernels, self._collate = kernels, collate
        context = multiprocessing.get_context("fork")
        self._started = context.Value("q", 0)
        self._finished = context.Semaphore(0)
        self._workers = [context.Process(target=self._work, daemon=True) for _ in range(workers)]

    def __call__(self, epoch: int) -> Iterator[int]:
        """Wait for one epoch's worth of tasks."""
        for worker in self._workers:
            if worker.pid is None:
                worker.start()
        for size in self._sizes:
            while not self._finished.acquire(timeout=1):
                if not all(worker.is_alive() for worker in self._workers):
                    raise RuntimeError("a worker of the limit died")
            yield size

    def batches(self) -> Iterator[Any]:
        """Yield one epoch of what the workers compute, made in this process."""
        for task in self._tasks:
            yield self._collate([self._kernels(item) for item in task])

    def _work(self) -> None:
        import torch

        become_worker()
        torch.set_num_threads(1)
        while True:
            with self._started.get_lock():
                number = self._started.value
                self._started.value += 1
            for item in self._tasks[number % len(self._tasks)]:
                self._kernels(item)
            self._finished.release()
