"""Run conversion tasks in order, with few in flight, on this machine's cores."""

import itertools
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from shardpipe import system
from shardpipe.errors import WorkerError

T = TypeVar("T")
R = TypeVar("R")

_GRACE_SECONDS = 2


class LocalWorkers:
    """Processes on this machine. One worker, or one task, needs no other process."""

    def __init__(self, count: int | None = None) -> None:
        self._count = system.usable_cores() if count is None else count

    def map(self, function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
        """Yield `function(task)` for each task, in order."""
        tasks = iter(tasks)
        first = list(itertools.islice(tasks, self._count if self._count > 1 else 0))
        count = len(first)
        tasks = itertools.chain(_drain(first), tasks)
        if count <= 1:
            yield from map(function, tasks)
            return
        pool = ProcessPoolExecutor(count, system.process_context(), _start_worker)
        running: deque[Future[R]] = deque()
        try:
            for task in tasks:
                running.append(pool.submit(_run, function, task))
                if len(running) > count:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        except BrokenProcessPool:
            raise WorkerError(
                "A worker was killed, most likely for lack of memory. Run again with fewer "
                "--workers or, when converting, a smaller --shard-size."
            ) from None
        except BaseException:
            # Otherwise their shards are waited for.
            for process in list(pool._processes.values()):  # noqa: SLF001
                process.terminate()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


_busy = _stopped = False


def _start_worker() -> None:
    system.become_worker()
    signal.signal(signal.SIGTERM, _stop)


def _stop(*_: object) -> None:
    """Give up the task, which removes its files. Dying while it answers would hang the pool."""
    global _stopped
    _stopped = True
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_GRACE_SECONDS)  # for an idle worker of a broken pool, or a task that goes on
    if _busy:
        raise KeyboardInterrupt


def _run(function: Callable[[T], R], task: T) -> R:
    global _busy
    try:
        _busy = True
        if _stopped:
            raise KeyboardInterrupt
        return function(task)
    finally:
        _busy = False


def _drain(items: list[T]) -> Iterator[T]:
    """Yield the items without keeping them: a task may hold a whole shard's data."""
    while items:
        yield items.pop(0)
