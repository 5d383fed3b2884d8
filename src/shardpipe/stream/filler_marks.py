"""Keep fillers recognisable when a user's transform builds a new dict without `__filler__`.

The key comes back only in a batch that has a filler, because the others may go straight to
`model(**batch)`. So that `gather` can tell those from a batch whose marks are unknown, the batch
becomes an `OrderedDict`, which can carry them as an attribute and which torch treats as a dict.
"""

from collections import OrderedDict
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch

KEY = "__filler__"


def kept_by(batch: Any) -> Sequence[bool] | None:
    """Return the marks that `restored` gave a batch, or None if it is no such batch."""
    return vars(batch).get(KEY) if type(batch) is OrderedDict else None


def is_marked(value: Any) -> bool:
    """Tell whether a sample or a batch shows its fillers."""
    return isinstance(value, dict | Mapping) and (KEY in value or kept_by(value) is not None)


def on_samples(samples: Sequence[Any], fillers: Sequence[bool]) -> list[Any]:
    """Return the samples with their marks, as far as they are dicts."""
    return [
        {**sample, KEY: filler} if isinstance(sample, dict) and KEY not in sample else sample
        for sample, filler in zip(samples, fillers, strict=True)
    ]


def restored(batch: Any, fillers: Sequence[bool], *, had_none: bool = False) -> Any:
    """Return a batch with the marks that it lost. With `had_none`, the key is not the user's own."""
    if not isinstance(batch, MutableMapping) or (KEY in batch and not had_none):
        return batch
    if type(batch) in (dict, OrderedDict):
        batch = OrderedDict(batch)
        vars(batch)[KEY] = fillers
    if any(fillers):
        batch[KEY] = torch.tensor(fillers)
    return batch
