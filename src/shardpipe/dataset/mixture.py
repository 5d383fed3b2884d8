"""`mix`: several datasets in one stream, by weight."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass

from shardpipe.dataset.dataset import Dataset, view_of
from shardpipe.dataset.view import View
from shardpipe.errors import UsageError


@dataclass(frozen=True)
class Mixture:
    """Datasets and their shares of an epoch, as `mix` returns them. For `Stream` only."""

    sources: tuple[tuple[Dataset, float], ...]
    epoch_size: int

    def __len__(self) -> int:
        return self.epoch_size


def mix(sources: Iterable[tuple[Dataset, float]], *, epoch_size: int | None = None) -> Mixture:
    """Mix datasets, with weights that are shares of samples.

    An epoch has `epoch_size` samples: by default, as many as the datasets together. Each dataset
    goes through all its samples before it repeats one, across epochs. Samples say where they are
    from in `__source__`.
    """
    pairs = list(sources)
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise UsageError("mix() takes pairs, as in mix([(books, 0.7), (calls, 0.3)]).")
    for number, (data, weight) in enumerate(pairs):
        if not (isinstance(weight, numbers.Real) and 0 < float(weight) < math.inf):
            raise UsageError(f"Source {number} has the weight {weight!r}. Give a positive number.")
        if not view_of(data).size:
            raise UsageError(f"Source {number} has no samples. Loosen its filter, or leave it out.")
    View([part for data, _ in pairs for part in view_of(data).parts])  # refuses a mismatch
    size = sum(len(data) for data, _ in pairs) if epoch_size is None else epoch_size
    if not isinstance(size, numbers.Integral) or size < 1:
        raise UsageError(f"epoch_size is {epoch_size!r}. Give a positive whole number.")
    return Mixture(tuple((data, float(weight)) for data, weight in pairs), int(size))
