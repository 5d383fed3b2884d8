"""What all recipes share: the `Stream` options that they pass on, and a check of lengths."""

from typing import TypedDict

import numpy as np

from shardpipe.errors import UsageError
from shardpipe.plan.batches import Split
from shardpipe.reading.dataset import Dataset, view_of


class StreamOptions(TypedDict, total=False):
    """What a recipe's `**stream_options` may hold. See `Stream` for their meaning."""

    shuffle_window: int | str | None
    split: Split
    max_errors: int
    virtual_ranks: int | None
    rank: int | None
    world_size: int | None


def refuse_short(data: Dataset, column: str, least: float, what: str) -> None:
    """Refuse samples whose `column` is below `least`, which `what` describes."""
    view = view_of(data)
    if (short := np.flatnonzero(view.numbers(column) < least)).size:
        raise UsageError(
            f"Sample {view.key(int(short[0]))!r} is shorter than {what} ({short.size:,} such in all). "
            f"Leave them out with data.where(pyarrow.compute.field({column!r}) >= {least})."
        )
