"""Tokens: shuffled records of 50 to 510 ids and labels, in padded batches of 64."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import ours, peers
from benchmarks.limit import Limit
from benchmarks.workloads import CORES, WORKER_COUNTS, Contender, Epochs, Tally, Workload

BATCH_SIZE = 64
RECORDS = 24_576
SHARDS = 24
FIELDS = ("input_ids", "labels")
COUNTS = (0, *WORKER_COUNTS)

Sample = dict[str, Any]


def build(source: Path, out: Path, scale: float) -> None:
    """Write random records with BERT's range of ids."""
    rng = np.random.default_rng(0)
    with (out / "records.jsonl").open("w") as file:
        for length in rng.integers(50, 511, max(1, round(RECORDS * scale))):
            ids, labels = rng.integers(1, 30_522, length), rng.integers(0, 5, length)
            print(json.dumps({"input_ids": ids.tolist(), "labels": labels.tolist()}), file=file)


def records(corpus: Path) -> Iterator[Sample]:
    """Yield each record as int32 arrays."""
    with (corpus / "records.jsonl").open() as file:
        for line in file:
            yield {name: np.array(values, np.int32) for name, values in json.loads(line).items()}


def stock_collate(samples: list[Sample]) -> Sample:
    """Pad as peers do."""
    import torch

    pad = torch.nn.utils.rnn.pad_sequence
    batch = {
        n: pad([torch.as_tensor(s[n]) for s in samples], batch_first=True).long() for n in FIELDS
    }
    return batch | {"input_ids_lengths": torch.tensor([len(s["input_ids"]) for s in samples])}


def _stream(folder: Path) -> Any:
    import shardpipe as sp

    return sp.Stream(sp.open(folder), batch_size=BATCH_SIZE, shuffle=True)


def _in_memory(corpus: Path) -> list[Sample]:
    import torch

    return [{n: torch.from_numpy(a).long() for n, a in each.items()} for each in records(corpus)]


def open_limit(folder: Path, workers: int) -> Epochs:
    """shardpipe's gather on bytes in memory, with no reads and no checksums."""
    import torch

    from shardpipe.codecs.files import npy
    from shardpipe.format.manifest import Field
    from shardpipe.reading.fetching import StoredArrays
    from shardpipe.stream.joining import join

    stored = {"input_ids": "uint16", "labels": "uint8"}
    fields = {n: Field(n, "array", "pad", "int64", t, (None,)) for n, t in stored.items()}
    arrays = list(records(folder))
    payloads = {n: [npy.encode(each[n].astype(t)) for each in arrays] for n, t in stored.items()}
    lengths = np.array([len(each["input_ids"]) for each in arrays])
    runs = [slice(n, min(n + BATCH_SIZE, len(arrays))) for n in range(0, len(arrays), BATCH_SIZE)]

    def kernels(run: slice) -> Sample:
        columns = {n: StoredArrays(payloads[n][run], lengths[run], fields[n]) for n in stored}
        batch = {name: torch.from_numpy(join(name, each, 0)[0]) for name, each in columns.items()}
        return batch | {"input_ids_lengths": lengths[run]}

    def collate(made: list[Sample]) -> Sample:
        rows = (zip(b["input_ids"], b["labels"], b["input_ids_lengths"], strict=True) for b in made)
        return stock_collate(
            [{"input_ids": a[:n], "labels": b[:n]} for row in rows for a, b, n in row]
        )

    return Limit(
        runs, kernels, collate, workers, items_per_task=32, samples=lambda r: r.stop - r.start
    )


def tally(batch: Sample) -> Tally:
    """Multiply ids by labels and by their place, so that a swap or a shift shows."""
    import torch

    ids, labels = batch["input_ids"], batch["labels"]
    assert ids.dtype == labels.dtype == torch.int64
    checksum = (ids * (labels + 1) * torch.arange(1, ids.shape[1] + 1)).sum().item()
    return Tally(len(ids), len(ids), checksum + batch["input_ids_lengths"].sum().item())


TASK = peers.Task(
    batch_size=BATCH_SIZE,
    fields=dict.fromkeys(FIELDS, np.ndarray),
    records=records,
    decoder=lambda: lambda record: record,
    samples=_in_memory,
    collate=stock_collate,
    per_shard=RECORDS // SHARDS,
    worker_counts=COUNTS,
)
PEERS = peers.GENERAL
WORKLOAD = Workload(
    unit="records",
    source=Path(),
    build=build,
    stores={
        **peers.stores(TASK, PEERS),
        "shardpipe": lambda corpus, out: ours.convert("tokens", corpus, out),
    },
    contenders={
        **peers.contenders(TASK, PEERS),
        **ours.contenders(_stream, COUNTS),
        "limit": Contender(open_limit, worker_counts=(CORES,)),
    },
    count=lambda batch: len(batch["input_ids"]),
    tally=tally,
    tolerance=0,
)
