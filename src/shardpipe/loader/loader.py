"""`Loader`: run a stream ahead of the trainer in worker processes, and keep its position."""

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from shardpipe import options, system
from shardpipe.errors import UsageError
from shardpipe.loader.device import CudaMover, Mover, parse_device, with_copies
from shardpipe.loader.pool import Pool, check_timeout
from shardpipe.options import Function, whole_number
from shardpipe.reading import calls
from shardpipe.stream import ranks
from shardpipe.stream.cursor import Cursor, Pass
from shardpipe.stream.meter import STAGES, Meter, watched
from shardpipe.stream.pipeline import BatchResult
from shardpipe.stream.resumable import Resumable
from shardpipe.stream.schedule import Lane
from shardpipe.stream.stages import batch_stages
from shardpipe.stream.stream import Stream


class Loader(Resumable):
    """Iterate a `Stream` in workers, with a resumable position.

    It yields the same batches as `DataLoader(stream, batch_size=None)`, but faster, and moves to
    the next epoch as it delivers the last batch. A batch that you keep is never overwritten.
    docs/distributed.md says where a loop starts after a `break`, or after a look at one batch.

    Workers stay alive across epochs. They end with `close()` or a `with` block, when the Loader is
    deleted, or when an epoch is left early.

    Args:
        stream: What to iterate. Its first Loader starts at `stream.epoch`, or at a position that was
            set, and the two then share one position. A later Loader goes on from there.
        num_workers: The number of worker processes; 0 makes batches in this process. The default
            is this rank's share of the cores, less one if that is over 4, and at most 16. It is
            worked out again when the workers start.
        device: Where to move the batches' tensors. CUDA copies run on a side stream, from pinned
            memory, or from ordinary memory with a warning if pinning fails. docs/streaming.md says
            which GPU "cuda" is, but a process that has more memory allocated on GPU 0 than on its
            local rank's GPU stays on GPU 0, and warns.
        keep_on_cpu: Keys of the batch not to move, such as the lengths for `pack_padded_sequence`.
            A `device_transform` gets them on the CPU too.
        device_transform: A function from batch to batch, or a list of them. It runs after the move,
            when the batch is asked for.
        prefetch: How many batches each worker makes ahead, or more if they are very cheap. Beyond
            2 per worker, all workers together make at most 128.
        timeout: The seconds to wait for one batch before raising; it needs workers. With or without
            it, the worker, step, sample and Python stack are logged after 30 s, 60 s and so on.
        multiprocessing_context: "fork", "spawn" or "forkserver". The default is the program's
            choice, or else "fork" on Linux. The other two need transforms that can be pickled.
            From Python 3.14 on, "forkserver" must be chosen here, not with `set_start_method`.

    Attributes:
        dataset: The stream.
        num_workers: The number of worker processes.

    Raises:
        ShardpipeError: If an argument is wrong. While iterating, if the stream raises, a worker
            dies, or `timeout` passes.

    Example:
        >>> with sp.Loader(sp.Stream(data, batch_size=32, shuffle=True), num_workers=2) as loader:
        ...     sizes = [len(batch["label"]) for batch in loader]
        >>> sizes, loader.epoch
        ([32, 32, 32, 4], 1)
    """

    def __init__(
        self,
        stream: Stream,
        *,
        num_workers: int | None = None,
        device: str | int | torch.device | None = None,
        keep_on_cpu: Iterable[str] = (),
        device_transform: Function | Sequence[Function] | None = None,
        prefetch: int = 2,
        timeout: float | None = None,
        multiprocessing_context: str | None = None,
    ) -> None:
        if not isinstance(stream, Stream):
            raise UsageError(
                f"Loader takes a Stream, not a {type(stream).__name__}. Use "
                "Loader(Stream(data, batch_size=32))."
            )
        if multiprocessing_context not in (None, "fork", "spawn", "forkserver"):
            raise UsageError("multiprocessing_context must be 'fork', 'spawn' or 'forkserver'.")
        self.dataset = stream
        self._default_workers = ranks.default_workers() if num_workers is None else None
        self.num_workers = self._default_workers or whole_number("num_workers", num_workers, 0)
        if timeout is not None:
            check_timeout(timeout, self.num_workers)
        prefetch = whole_number("prefetch", prefetch, 1, 64)
        self._pool_options = prefetch, multiprocessing_context, timeout
        self._device = None if device is None else parse_device(device)
        self._kept = _kept_keys(keep_on_cpu)
        own = options.functions("device_transform", device_transform)
        self._device_stages = batch_stages("device_transform", own, 1)
        self._pipeline, self._cursor = stream._pipeline, stream._cursors.attach(self)  # noqa: SLF001
        if self._device is not None and self._device.type != "cpu":
            self._device_stages[:0] = self._pipeline.stages.on_device
            self._pipeline = replace(self._pipeline, ends_on_host=True)
        self._home = calls.Home()
        self._running: _Running | None = None
        self._totals: defaultdict[str, float] = defaultdict(int)  # counts, and seconds too

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_running": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """Return the steps in a whole epoch, even when resuming within one."""
        return len(self.dataset)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._cursor.next_batch.epoch

    @property
    def sampler(self) -> "_Sampler":
        """Provides `set_epoch` to trainers that look for it here."""
        return _Sampler(self._cursor)

    def __iter__(self) -> Iterator[Any]:
        # A generator reads the position at the first batch. Some trainers set it after iter().
        current = self._cursor.begin()
        try:
            results = self._results(current) if current.steps else iter(())
            yield from current.deliver(results, self._pipeline.max_errors, self._totals)
        finally:
            if current.is_open and current.step < current.lane.stop:
                self._stop()
            current.close()

    def forever(self) -> Iterator[Any]:
        """Yield batches without end, epoch after epoch.

        Example:
            >>> loader = sp.Loader(sp.Stream(data, batch_size=25), num_workers=0)
            >>> batches = loader.forever()
            >>> ten = [next(batches) for _ in range(10)]
            >>> loader.epoch
            2
        """
        while True:
            yield from self

    def stats(self, *, reset: bool = False) -> dict[str, Any]:
        """Report where the trainer's and workers' time went.

        Args:
            reset: Whether to count from zero again after this call.

        Returns:
            A dict. `batches` and `samples` count what was delivered, and `skipped` and `damaged`
            the samples that were lost. `wait_seconds` is the time spent waiting for batches,
            `trainer_seconds` the time between them, and `wait_share` the wait's share of both.
            `worker_seconds` maps "read", "decode", "transform", "collate", "handover" and "idle"
            to their seconds, summed over the `num_workers` workers.

        Example:
            >>> loader = sp.Loader(sp.Stream(data, batch_size=25), num_workers=0)
            >>> batches = list(loader)
            >>> loader.stats()["samples"]
            100
        """
        totals = self._totals
        waited, trainer = float(totals["waited"]), float(totals["trainer"])
        stats = {
            **{name: int(totals[name]) for name in ("batches", "samples", "skipped", "damaged")},
            "num_workers": self.num_workers,
            "wait_seconds": waited,
            "trainer_seconds": trainer,
            "wait_share": waited / (waited + trainer) if waited else 0.0,
            "worker_seconds": {s: float(totals[s]) for s in (*STAGES, "handover", "idle")},
        }
        if reset:
            totals.clear()
        return stats

    def close(self) -> None:
        """End the workers, until the next iteration.

        Example:
            >>> loader = sp.Loader(sp.Stream(data, batch_size=25))
            >>> loader.close()
        """
        if self._cursor.latest:
            self._cursor.latest.close()
        self._stop()

    def _cursor_for(self, method: str, epoch: int | None = None) -> Cursor:
        return self._cursor

    def _stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running.close()

    def _start(self, lane: Lane) -> "_Running":
        pool, mover = None, None
        if self.num_workers:
            if self.num_workers == self._default_workers:
                # Lightning starts the other ranks after the script has made its Loader.
                self.num_workers = self._default_workers = ranks.default_workers()
            self._pipeline.schedule.plan(lane)  # now, so that forked workers share the plan
            pool = Pool(self._pipeline, self.num_workers, self._totals, *self._pool_options)
        if self._device is not None:
            mover = (CudaMover if self._device.type == "cuda" else Mover)(self._device, self._kept)
        return _Running(pool, mover)

    def _results(self, current: Pass) -> Iterator[BatchResult]:
        lane, pipeline, running = current.lane, self._pipeline, self._running
        if running is None or running.owner != os.getpid():
            running = self._running = self._start(lane)
        pool, mover = running.pool, running.mover
        if pool is not None:
            results = pool.results(lane, current.steps.start, mover)
        else:
            meter = Meter(self._totals)
            results = pipeline.run_here(lane, current.steps, meter, self._home)
            results = watched(results, pipeline.schedule.view, meter)
        if mover is not None:
            results = with_copies(results, mover, lambda: pool is not None and pool.has_next(lane))
        if mover is None and not self._device_stages:
            return results
        return map(self._on_device, results, itertools.repeat(lane), current.steps)

    def _on_device(self, result: BatchResult, lane: Lane, step: int) -> BatchResult:
        # `with_copies` gave a function that finishes the copy.
        batch = result.batch if self._device is None else result.batch()
        fillers = result.fillers
        for stage in self._device_stages:
            seed = stage.is_users and self._home.is_here
            with calls.generators_kept() if seed else contextlib.nullcontext():
                batch = self._pipeline.apply(stage, batch, lane, step, {}, fillers, seed=seed)
        return result._replace(batch=batch)


class _Running:
    """A Loader's pool and mover. Only the process that made them may use them."""

    def __init__(self, pool: Pool | None, mover: Mover | None) -> None:
        self.owner, self.pool, self.mover = os.getpid(), pool, mover
        stack = contextlib.ExitStack()
        for each in (pool, mover):  # closed in reverse, so the slots are unpinned before they go
            if each is not None:
                stack.callback(each.close)
        self.close = system.finalize_here(self, stack.close)


def _kept_keys(given: Any) -> frozenset[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"keep_on_cpu is {given!r}. Give keys of the batch, as ['audio_lengths'].")
    return frozenset(names)


class _Sampler:
    """Sets a Loader's epoch for a trainer, but never rewinds a resumed run."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self.steps_left = cursor.steps_left

    def set_epoch(self, epoch: int) -> None:
        # After two resumes from an epoch's last batch, Lightning's epoch is one too low.
        if not self._cursor.restored or epoch >= self._cursor.next_batch.epoch:
            self._cursor.seek(epoch, None)
