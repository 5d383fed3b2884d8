"""A Loader's worker process: make the batches that it is asked for, until the trainer goes."""

import gc
import os
import pickle
import traceback
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any, NamedTuple

import pyarrow as pa
import threadpoolctl
import torch

from shardpipe import system
from shardpipe.errors import ShardpipeError, UsageError, WorkerError
from shardpipe.stream.handover import SlotWriter
from shardpipe.stream.maker import BatchMaker, Lane, Made


class Task(NamedTuple):
    """Steps of a lane, and the slot to put them in."""

    lane: Lane
    start: int
    stop: int
    slot: int
    early: bool  # in an epoch that the trainer has not begun, and may never


class Failure(NamedTuple):
    """An exception on its way to the trainer; pickling alone would lose its cause and traceback."""

    kind: type[ShardpipeError]
    message: str
    cause: bytes | None
    trace: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """Describe an exception that was just caught."""
        ours = isinstance(error, ShardpipeError)
        original = error.__cause__ if ours else error
        try:
            cause = pickle.dumps(original) if original else None
        except Exception:
            cause = None
        trace = "".join(traceback.format_exception(original)) if original else ""
        if isinstance(error, ShardpipeError):
            return cls(type(error), str(error), cause, trace)
        return cls(WorkerError, f"A worker failed: {type(error).__name__}: {error}", cause, trace)

    def exception(self) -> ShardpipeError:
        """Return the exception to raise in the trainer."""
        error = self.kind(
            f"{self.message}\n\nIn the worker:\n{self.trace}" if self.trace else self.message
        )
        try:
            error.__cause__ = pickle.loads(self.cause) if self.cause else None
        except Exception:  # its class takes other arguments than it pickles; the text has it all
            error.__cause__ = None
        return error


def serve(maker: BatchMaker, connection: Connection, file: system.SharedFile) -> None:
    """Answer each task with where its result is in the slot, and where the time went."""
    system.become_worker()
    _use_one_thread(blas=maker.computes)
    gc.freeze()  # or collections would write to, and so copy, every page inherited from the trainer
    slots: dict[int, SlotWriter] = {}
    while True:
        waiting = perf_counter()
        try:
            task: Task = connection.recv()
        except (EOFError, OSError):
            return
        started = perf_counter()
        maker.seconds = dict.fromkeys(maker.seconds, 0.0)
        if task.slot not in slots:
            slots[task.slot] = SlotWriter(file, task.slot)
        where = _run(maker, task, slots[task.slot])
        busy = perf_counter() - started
        other = {"handover": busy - sum(maker.seconds.values()), "idle": started - waiting}
        try:
            connection.send_bytes(pickle.dumps((where, maker.seconds | other)))
        except OSError:
            return


def _run(maker: BatchMaker, task: Task, slot: SlotWriter) -> tuple[int, int]:
    slot.clear()
    results: list[Made | Failure] = []
    try:
        steps = range(task.start, task.stop)
        results.extend(maker.draft(task.lane, steps, slot.allocate, look_ahead=not task.early))
    except Exception as error:
        results.append(Failure.of(error))
    try:
        return slot.dump(results)
    except Exception as error:
        unfit: Any = UsageError(
            f"A batch cannot be sent from the worker: {error}. Return only what can be pickled "
            "from transform and collate_fn, or use num_workers=0."
        )
        return slot.dump([Failure.of(unfit)])


def _use_one_thread(*, blas: bool) -> None:
    """Keep libraries from starting threads: the workers already fill the cores."""
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    if blas:  # finding the libraries takes longer than a first batch of tokens
        threadpoolctl.threadpool_limits(1, "blas")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
