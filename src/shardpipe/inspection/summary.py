"""Describe a dataset from its manifests and index alone.

`shardpipe info --json` prints a `Description`, and its help explains every field.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from shardpipe.format.manifest import is_dense, read_manifest
from shardpipe.inspection.starter import Starter, sample_rates
from shardpipe.plan.packing import FittedRows
from shardpipe.reading import opening
from shardpipe.reading.dataset import view_of
from shardpipe.reading.store import Store
from shardpipe.reading.view import View

_BINS = 10
_ROW_LENGTHS = (512, 1024, 2048, 4096, 8192)
_DOCUMENTS_FITTED, _TOKENS_FITTED = 100_000, 1 << 28
#: Index columns that are worth a histogram where there is no length, and their units.
_OTHER_MEASURES = {"num_boxes": "boxes", "width": "pixels"}


class OneVersion(Struct):
    version: int
    samples: int
    change: str


class OneDataset(Struct):
    path: str
    kind: str
    samples: int
    shards: int
    bytes: int
    fingerprint: str
    version: int
    versions: list[OneVersion]


class FieldSummary(Struct):
    codec: str
    dtype: str | None
    shape: tuple[int | None, ...] | None
    layout: str
    optional: bool
    partial: bool


class SegmentSummary(Struct):
    length: int
    arrays: int


class Total(Struct):
    total: float
    unit: str


class Packing(Struct):
    length: int
    rows: int
    whole_fill: float  # the share of a row that is no padding, under `whole=True`
    longer: float  # the share of documents that are split even then


class Histogram(Struct):
    """`counts[i]` values are at least `edges[i]` and below the next edge, or at the last."""

    column: str
    unit: str
    min: float
    median: float
    mean: float
    max: float
    edges: list[float]
    counts: list[int]


class Description(Struct):
    datasets: list[OneDataset]
    samples: int
    shards: int
    bytes: int
    length: Total | None
    segments: SegmentSummary | None
    fields: dict[str, FieldSummary]
    columns: list[str]
    sample_rates: dict[int, int]  # how many recordings have each
    classes: list[Any] | None
    tokenizer: Any
    histogram: Histogram | None
    packing: list[Packing]
    python: str


def summarize(urls: Sequence[str], index: str | None, version: int | None = None) -> Description:
    data = opening.open(urls, index=index, version=version)
    view = view_of(data)
    stores, first = [part.store for part in view.parts], view.manifest
    datasets = [_one(part.store, part.samples.size) for part in view.parts]
    shards = [shard for store in stores for shard in store.manifest.shards]
    total = round(math.fsum(shard.total_length or 0 for shard in shards), 6)
    arrays = sum(store.manifest.samples for store in stores)
    names = (name for store in stores for name in store.index.schema.names)
    classes = view.info.get("classes")
    return Description(
        datasets=datasets,
        samples=len(data),
        shards=len(shards),
        bytes=sum(each.bytes for each in datasets),
        length=Total(total, first.length.unit) if first.length else None,
        segments=SegmentSummary(first.items.length, arrays) if first.items else None,
        fields=_fields(view),
        columns=[name for name in dict.fromkeys(names) if not name.startswith("_")],
        sample_rates=sample_rates(view),
        classes=classes if isinstance(classes, list) else None,
        tokenizer=first.info.get("tokenizer"),
        histogram=_histogram(stores),
        packing=_packing(view, int(total)),
        python=Starter(data).python(urls, index, version),
    )


def _packing(view: View, tokens: int) -> list[Packing]:
    is_text = view.manifest.kind == "tokens" or is_dense(view.manifest.fields)
    if not (is_text and view.length and view.length.unit == "tokens"):
        return []
    lengths = view.numbers("length")[:_DOCUMENTS_FITTED].astype(np.int64)
    lengths = lengths[lengths.cumsum() - lengths < _TOKENS_FITTED]
    packings = []
    for length in _ROW_LENGTHS if lengths.any() else ():
        fill = float(lengths.sum() / length / FittedRows(lengths, length).size)
        longer = float((lengths > length).mean())
        packings.append(Packing(length, -(-tokens // length), fill, longer))
    return packings


def _one(store: Store, samples: int) -> OneDataset:
    manifest = store.manifest
    size = sum(shard.bytes for shard in (*manifest.shards, *manifest.added))
    first = (manifest.history and read_manifest(store.folder)) or manifest
    versions = [OneVersion(1, first.samples, "first written")]
    versions += [OneVersion(n, v.samples, v.what) for n, v in enumerate(manifest.history, 2)]
    path, kind, shards = str(store.shard_folder), manifest.kind, len(manifest.shards)
    fingerprint = manifest.fingerprint
    return OneDataset(path, kind, samples, shards, size, fingerprint, manifest.version, versions)


def _fields(view: View) -> dict[str, FieldSummary]:
    fields: dict[str, FieldSummary] = {}
    for part in view.parts:
        for name, field in part.store.manifest.fields.items():
            shape, layout = part.samples.fields[name].shape, view.batching.get(name, field).layout
            facts = field.codec, field.dtype, shape, layout, field.optional, field.partial
            known = fields.setdefault(name, FieldSummary(*facts))
            if known.shape is None or shape is None or len(known.shape) != len(shape):
                known.shape = None
            else:
                sizes = zip(known.shape, shape, strict=True)
                known.shape = tuple(ours if ours == theirs else None for ours, theirs in sizes)
    return fields


def _histogram(stores: list[Store]) -> Histogram | None:
    length = stores[0].manifest.length
    for column, unit in [(length.column, length.unit)] if length else _OTHER_MEASURES.items():
        if not all(column in store.index.numeric for store in stores):
            continue
        values = np.concatenate([store.index[column] for store in stores])
        values = values[np.isfinite(values) & (values >= 0)]  # the others are unknown
        if len(values):
            low, high, edges = values.min().item(), values.max().item(), _edges(values)
            median, mean = float(np.median(values)), float(values.mean())
            counts = np.histogram(values, edges)[0].tolist()
            return Histogram(column, unit, low, median, mean, high, edges, counts)
    return None


def _edges(values: NDArray[Any]) -> list[float]:
    """Cut the values' range at round numbers."""
    low, high = values.min().item(), values.max().item()
    least = max((high - low) / _BINS, 1 if values.dtype.kind in "iu" else 0.001)
    power = 10 ** math.floor(math.log10(least))
    width = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    steps = range(int(low // width) - 1, int(high // width) + 3)
    edges = [round(step * width, 3) for step in steps]
    start = max(place for place, edge in enumerate(edges) if edge <= low)
    stop = min((place for place, edge in enumerate(edges) if edge > high), default=len(edges))
    return edges[start : stop + 1]
