"""shardpipe as a contender, on any workload's stream."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.workloads import CORES, WORKER_COUNTS, Contender, Epochs

PREVIOUS = "shardpipe-previous"


def convert(*arguments: object) -> None:
    """Convert as a user would, from the command line."""
    command = ["shardpipe", "convert", *map(str, arguments), "--quiet"]
    subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)


def contenders(
    make_stream: Callable[[Path], Any], worker_counts: tuple[int, ...] = WORKER_COUNTS
) -> dict[str, Contender]:
    """Return `Loader`, with a worker a core and no sweep, and `Stream` under a stock `DataLoader`.

    If `SHARDPIPE_PREVIOUS` names the `src` folder of another commit, its `Loader` races too.
    """
    previous = os.environ.get("SHARDPIPE_PREVIOUS")

    def open_loader(folder: Path, workers: int) -> Epochs:
        import shardpipe as sp

        loader = sp.Loader(make_stream(folder), num_workers=workers)
        return lambda epoch: loader.set_epoch(epoch) or loader

    def open_stream(folder: Path, workers: int) -> Epochs:
        from torch.utils.data import DataLoader

        stream = make_stream(folder)
        loader = DataLoader(stream, None, num_workers=workers, persistent_workers=workers > 0)
        return lambda epoch: stream.set_epoch(epoch) or loader

    def open_previous(folder: Path, workers: int) -> Epochs:
        sys.path.insert(0, previous)
        for name in [name for name in sys.modules if name.partition(".")[0] == "shardpipe"]:
            del sys.modules[name]
        import shardpipe as sp

        if not Path(sp.__file__).is_relative_to(previous):
            sys.exit(f"SHARDPIPE_PREVIOUS must be an absolute path to a src folder, not {previous}")
        return open_loader(folder, workers)

    others = {PREVIOUS: Contender(open_previous, "shardpipe", (CORES,))} if previous else {}
    return others | {
        "shardpipe": Contender(open_loader, "shardpipe", (CORES,), ("shardpipe.stream",)),
        "shardpipe-dataloader": Contender(
            open_stream, "shardpipe", worker_counts, ("shardpipe.stream",)
        ),
    }
