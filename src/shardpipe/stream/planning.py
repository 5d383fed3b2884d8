"""Build a stream's planner, and check its limits against its data."""

import math
import numbers
from typing import Any

import numpy as np
import xxhash

from shardpipe.dataset.dataset import Dataset, view_of
from shardpipe.dataset.mixture import Mixture
from shardpipe.dataset.view import View
from shardpipe.errors import UsageError
from shardpipe.plan.mixing import Blend
from shardpipe.plan.order import BLOCK_BYTES, DEFAULT_WINDOW_BYTES, cut_blocks
from shardpipe.plan.planner import Planner
from shardpipe.plan.state import Identity
from shardpipe.storage.sizes import parse_size
from shardpipe.stream.collate import Collate
from shardpipe.stream.options import Function


def make_planner(
    data: Dataset | Mixture, *, shuffle: bool, shuffle_window: int | str | None, seed: int
) -> tuple[View, Planner, Identity]:
    """Return what a stream reads, its planner, and the identity of its saved states."""
    sources = data.sources if isinstance(data, Mixture) else ((data, 1.0),)
    views = [view_of(each) for each, _ in sources]
    if not views[0].size:
        raise UsageError("The dataset has no samples: its view is empty. Loosen the filter.")
    window = blocks = None
    if shuffle:
        views = [view.in_storage_order() for view in views]
        if shuffle_window == "auto":
            window = None if views[0].manifest.items else DEFAULT_WINDOW_BYTES
        elif shuffle_window is not None:
            window = parse_size(shuffle_window, "shuffle_window")
        blocks = [cut_blocks(view.all_sample_bytes(), window) if window else None for view in views]

    view, blend, fingerprint = views[0], None, views[0].fingerprint
    if isinstance(data, Mixture):
        weights = [weight for _, weight in sources]
        view, blend = View.joined(views), Blend([v.size for v in views], weights, data.epoch_size)
        described = [each.fingerprint for each in views], weights
        fingerprint = xxhash.xxh3_64_hexdigest(repr(described).encode())
    identity = Identity(fingerprint, len(data), seed, shuffle, window, BLOCK_BYTES)
    return view, Planner(view.size, seed, blocks, view.numbers, blend), identity


def same_fields(view: View, collate: Function) -> None:
    """Refuse now what the default collate would refuse when two datasets first share a batch."""
    if type(collate) is not Collate or len({frozenset(p.fields) for p in view.parts}) == 1:
        return
    first, *others = view.used_parts()
    for other in others:
        if odd := sorted((first.fields.keys() ^ other.fields.keys()) - collate._drop):
            raise UsageError(
                f"{first.store.folder} and {other.store.folder} differ in the fields {odd}, so they "
                f"cannot share a batch. Use select_fields(), Collate(drop={odd}), or a transform."
            )


def budget_column(view: View, budget: Any, length: str | None) -> str:
    """Return the column that `max_batch_length` counts, having checked every sample against it."""
    if isinstance(budget, bool) or not (
        isinstance(budget, numbers.Real) and 0 < float(budget) < math.inf
    ):
        raise UsageError(f"max_batch_length is {budget!r}. Give a positive number.")
    column = length or (view.length and view.length.column)
    if not column:
        raise UsageError(
            "This dataset has no length for max_batch_length to count. Name a column of "
            "data.index with length=, or use batch_size."
        )
    lengths, budget = view.numbers(column), float(budget)
    if not lengths.min() >= 0:
        place = int(np.flatnonzero(~(lengths >= 0))[0])
        raise UsageError(
            f"Sample {view.key(place)!r} has no usable {column} (it is missing or negative). Leave "
            f"it out with data.where(pyarrow.compute.field({column!r}) >= 0)."
        )
    longest = int(lengths.argmax())
    if lengths[longest].item() > budget:
        over = np.count_nonzero(lengths > np.float64(budget))
        raise UsageError(
            f"Sample {view.key(longest)!r} has a {column} of {lengths[longest]}, over "
            f"max_batch_length={budget:.15g} ({over:,} such in all). Raise "
            f"the limit, or leave them out with data.where(pyarrow.compute.field({column!r}) <= "
            f"{budget:.15g})."
        )
    return column
