"""One epoch of the speech workload with nothing cached, in a process of its own."""

from __future__ import annotations

import io
import json
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.workloads import speech


def write_litdata(corpus: Path, out: Path) -> None:
    """Write the same FLAC bytes and texts with `optimize`, in the chunks that litdata advises."""
    import litdata

    inputs = [(str(path), text) for path, text in speech.utterances(corpus)]
    litdata.optimize(
        _litdata_item,
        inputs,
        output_dir=str(out),
        chunk_bytes="64MB",
        num_workers=1,
        reorder_files=False,
    )


def _litdata_item(utterance: tuple[str, str]) -> dict[str, Any]:
    path = Path(utterance[0])
    return {"key": path.stem, "flac": path.read_bytes(), "text": utterance[1]}


def _shardpipe(urls: list[str], workers: int, cache: str, rank: int, ranks: int) -> Iterable[Any]:
    import shardpipe as sp

    stream = sp.Stream(
        sp.open(urls, cache_dir=cache),
        batch_size=speech.BATCH_SIZE,
        shuffle=True,
        transform=sp.speech.LogMel(),
        rank=rank,
        world_size=ranks,
    )
    return sp.Loader(stream, num_workers=workers)


def _webdataset(urls: list[str], workers: int, *_: Any) -> Iterable[Any]:
    """Read over HTTPS, which spares it the start of an `aws s3 cp` for each shard."""
    import webdataset

    features = speech.stock_features()
    dataset = (
        webdataset.WebDataset(urls, shardshuffle=100, empty_check=False)
        .shuffle(1000)
        .map(lambda raw: features(raw["__key__"], io.BytesIO(raw["flac"]), raw["txt"].decode()))
        .batched(speech.BATCH_SIZE, collation_fn=speech.stock_collate)
    )
    return webdataset.WebLoader(dataset, batch_size=None, num_workers=workers)


def _litdata(urls: list[str], workers: int, cache: str, *_: Any) -> Iterable[Any]:
    import litdata

    features = speech.stock_features()
    dataset = litdata.StreamingDataset(
        urls[0],
        cache_dir=cache,
        shuffle=True,
        max_pre_download=4,
        transform=lambda raw: features(raw["key"], io.BytesIO(raw["flac"]), raw["text"]),
    )
    return litdata.StreamingDataLoader(
        dataset, batch_size=speech.BATCH_SIZE, num_workers=workers, collate_fn=speech.stock_collate
    )


def measure(library: str, urls: list[str], workers: int, rank: int, ranks: int) -> dict[str, Any]:
    """Time from opening the data to the first batch and to the last. Imports are not counted."""
    for module in ("torch", "torchaudio", "soundfile", library):
        __import__(module)
    opening = {"shardpipe": _shardpipe, "webdataset": _webdataset, "litdata": _litdata}[library]
    with tempfile.TemporaryDirectory() as cache:
        start, arrivals, keys = perf_counter(), [], []
        for batch in opening(urls, workers, cache, rank, ranks):
            arrivals.append(perf_counter() - start)
            keys += zip(batch["__key__"], batch["features_lengths"].tolist(), strict=True)
    return {"first_batch": arrivals[0], "seconds": arrivals[-1], "samples": keys}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(**json.loads(sys.argv[1]))))
