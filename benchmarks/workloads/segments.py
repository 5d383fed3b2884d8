"""Segments: shuffled 128-frame cuts of float32 [T, 512] arrays, in batches of 128."""

from __future__ import annotations

import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import ours, peers
from benchmarks.limit import Limit
from benchmarks.workloads import CORES, WORKER_COUNTS, Contender, Epochs, Tally, Workload

BATCH_SIZE = FRAMES = 128
WIDTH = 512
ARRAYS = 640
PAIRS = 6144
SHARDS = 24
COUNTS = (0, *WORKER_COUNTS)


def build(source: Path, out: Path, scale: float) -> None:
    """Write a pickle of arrays and an index of pairs, as adaptive_voice_conversion has them."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(FRAMES + 1, 530, max(1, round(ARRAYS * scale)))
    arrays = {
        f"p{n}.wav": rng.standard_normal((t, WIDTH), np.float32) for n, t in enumerate(lengths)
    }
    chosen = rng.integers(len(lengths), size=max(1, round(PAIRS * scale)))
    pairs = [[f"p{n}.wav", int(rng.integers(lengths[n] - FRAMES + 1))] for n in chosen]
    with (out / "train.pkl").open("wb") as file:
        pickle.dump(arrays, file)
    (out / "pairs.json").write_text(json.dumps(pairs))


def segments(corpus: Path) -> list[Any]:
    """Return each pair's segment, as a view of the pickle in memory."""
    with (corpus / "train.pkl").open("rb") as file:
        arrays = pickle.load(file)
    pairs = json.loads((corpus / "pairs.json").read_text())
    return [arrays[name][start : start + FRAMES] for name, start in pairs]


def write_shardpipe(corpus: Path, out: Path) -> None:
    """Store each array once."""
    ours.convert(
        "pickle",
        corpus / "train.pkl",
        out,
        "--index",
        corpus / "pairs.json",
        "--segment-size",
        FRAMES,
    )


def records(corpus: Path) -> Iterator[dict[str, Any]]:
    """Yield each segment for peers to store, since they cannot read a part of a record."""
    return ({"features": segment} for segment in segments(corpus))


def stock_collate(samples: list[Any]) -> dict[str, Any]:
    """Stack as PyTorch does: in a worker, straight into shared memory."""
    import torch

    return {"features": torch.utils.data.default_collate(samples)}


def _stream(folder: Path) -> Any:
    import shardpipe as sp

    return sp.Stream(sp.open(folder), batch_size=BATCH_SIZE, shuffle=True)


def open_limit(folder: Path, workers: int) -> Epochs:
    """One copy of each segment, from memory into a batch that is used again."""
    views, out = segments(folder), np.empty((BATCH_SIZE, FRAMES, WIDTH), np.float32)

    def batches() -> Iterator[list[Any]]:
        return (views[start : start + BATCH_SIZE] for start in range(0, len(views), BATCH_SIZE))

    def collate(made: list[Any]) -> dict[str, Any]:
        return stock_collate(list(made[0]))

    return Limit(
        list(batches()),
        lambda batch: np.stack(batch, out=out[: len(batch)]),
        collate,
        workers,
        items_per_task=1,
        samples=len,
    )


def tally(batch: dict[str, Any]) -> Tally:
    """Weigh each frame by its place, so that a shifted segment shows."""
    import torch

    frames = batch["features"].abs().sum(2).double()
    return Tally(len(frames), len(frames), (frames * torch.arange(1, FRAMES + 1)).sum().item())


TASK = peers.Task(
    batch_size=BATCH_SIZE,
    fields={"features": np.ndarray},
    records=records,
    decoder=lambda: lambda record: record["features"],
    samples=segments,
    collate=stock_collate,
    per_shard=PAIRS // SHARDS,
    worker_counts=COUNTS,
)
PEERS = peers.GENERAL
WORKLOAD = Workload(
    unit="segments",
    source=Path(),
    build=build,
    stores={**peers.stores(TASK, PEERS), "shardpipe": write_shardpipe},
    contenders={
        **peers.contenders(TASK, PEERS),
        **ours.contenders(_stream, COUNTS),
        "limit": Contender(open_limit, worker_counts=(CORES,)),
    },
    count=lambda batch: len(batch["features"]),
    tally=tally,
    tolerance=1e-9,
)
