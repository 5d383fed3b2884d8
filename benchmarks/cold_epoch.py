"""One epoch of the speech workload with nothing cached, in a process of its own."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks import peers
from benchmarks.peers import litdata
from benchmarks.peers.webdataset import batches
from benchmarks.workloads import speech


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

    dataset = batches(speech.TASK, urls)
    return webdataset.WebLoader(dataset, batch_size=None, num_workers=workers)


def _litdata(urls: list[str], workers: int, cache: str, *_: Any) -> Iterable[Any]:
    options = {"cache_dir": cache, "max_pre_download": 4}
    return litdata.open_loader(speech.TASK, urls[0], workers, **options)(0)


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
    peers.enable()
    Path(sys.argv[2]).write_text(json.dumps(measure(**json.loads(sys.argv[1]))))
