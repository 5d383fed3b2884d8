"""The measurements themselves, each of which runs in a fresh process."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil

from benchmarks import workloads
from benchmarks.limit import Limit

Result = dict[str, Any]


def run(trial: Callable[..., Result], **arguments: Any) -> Result:
    """Return the result of one of this file's trials, run in a fresh process."""
    with tempfile.NamedTemporaryFile("r") as result:
        command = ["benchmarks.trials", trial.__name__, json.dumps(arguments, default=str)]
        status = subprocess.call(
            [sys.executable, "-m", *command, result.name],
            cwd=Path(__file__).parents[1],
            stdout=sys.stderr,
        )
        if status:
            sys.exit(f"this trial failed with status {status}: {' '.join(command[1:])}")
        return dict(json.load(result))


def throughput(
    workload: str, contender: str, folder: str, workers: int, seconds: float, check: bool
) -> Result:
    """Time whole epochs after the first, for at least `seconds`.

    The clock runs without a break from the end of one epoch to the end of another, and the consumer
    does nothing before or between, so what is prefetched at both ends cancels out. The work is
    checked and the memory read in one more epoch, because both would slow a timed one.
    """
    import torch  # Every trainer has it, so it is not counted to the first batch.

    work = workloads.load(workload)
    opening = perf_counter()
    epochs = work.contenders[contender].open(Path(folder), workers)
    count = int if isinstance(epochs, Limit) else work.count
    first_batch = None
    for _ in epochs(0):
        first_batch = first_batch or perf_counter() - opening

    start, start_cpu = perf_counter(), _tree_cpu_seconds()
    counts: list[int] = []
    while not counts or perf_counter() - start < seconds:
        counts.append(sum(map(count, epochs(len(counts) + 1))))
    result: Result = {
        "samples_per_second": sum(counts) / (perf_counter() - start),
        "cpu_seconds_per_sample": (_tree_cpu_seconds() - start_cpu) / sum(counts),
        "first_batch_seconds": first_batch,
        "epoch_samples": counts,
    }
    if check:
        torch.set_num_threads(1)
        peak, tallies = _PeakMemory(), []
        for batch in epochs.batches() if isinstance(epochs, Limit) else epochs(len(counts) + 1):
            tallies.append(work.tally(batch))
            peak.read()
        result |= {"tally": [sum(part) for part in zip(*tallies, strict=True)], "peak": peak.bytes}
    return result


def memory(
    workload: str, contender: str, folder: str, workers: int, epochs: int, steps: int | None
) -> Result:
    """Read the memory and open files in each epoch, leaving it after `steps` batches if given."""
    work = workloads.load(workload)
    batches = work.contenders[contender].open(Path(folder), workers)
    result: Result = {"peak": [], "descriptors": [], "samples": []}
    for epoch in range(epochs):
        peak, samples = _PeakMemory(), 0
        for batch in islice(batches(epoch), steps):
            samples += work.count(batch)
            peak.read()
        result["peak"].append(peak.bytes)
        result["samples"].append(samples)
        result["descriptors"].append(_tree_sum(psutil.Process.num_fds))
    return result


def conversion(workload: str, store: str, smallest: str, corpus: str, scratch: str) -> Result:
    """Time a conversion, less that of the smallest corpus, which is its start-up."""
    write = workloads.load(workload).stores[store]

    def timed(source: str) -> tuple[float, int]:
        with tempfile.TemporaryDirectory(dir=scratch) as out:
            os.sync()  # An earlier writer's pages must not be flushed on this one's time.
            start = perf_counter()
            write(Path(source), Path(out))
            seconds = perf_counter() - start
            return seconds, sum(f.stat().st_size for f in Path(out).rglob("*") if f.is_file())

    timed(smallest)  # Imports, for a converter that runs in this process.
    start_up, _ = timed(smallest)
    seconds, size = timed(corpus)
    return {"seconds": seconds - start_up, "subtracted_seconds": start_up, "bytes": size}


class _PeakMemory:
    """The highest proportional set size of the process tree, mapped files aside."""

    def __init__(self) -> None:
        self.bytes = 0
        self._due = 0.0

    def read(self) -> None:
        if perf_counter() >= self._due:
            self.bytes = max(self.bytes, int(_tree_sum(_memory_bytes)))
            self._due = perf_counter() + 0.1


def _memory_bytes(process: psutil.Process) -> int:
    rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return sum(int(kb) * 1024 for kb in re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup))


def _tree_cpu_seconds() -> float:
    # User and system time, of each process and of its children that have ended.
    return _tree_sum(lambda process: sum(process.cpu_times()[:4]))


def _tree_sum(read: Callable[[psutil.Process], float]) -> float:
    root = psutil.Process()
    tree: Iterable[psutil.Process] = [root, *root.children(recursive=True)]
    total: float = 0
    for process in tree:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            total += read(process)
    return total


if __name__ == "__main__":
    _, name, given, path = sys.argv
    Path(path).write_text(json.dumps(globals()[name](**json.loads(given))))
