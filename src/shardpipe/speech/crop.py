"""A transform that cuts a sequence to a fixed length."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardpipe.dataset.sample import STACK, context, updated
from shardpipe.errors import UsageError
from shardpipe.stream.options import whole_number


@dataclass(frozen=True)
class RandomCrop:
    """Cut `field` to `length` along its first axis. Every start that fits is equally likely."""

    length: int
    field: str = "features"

    def __post_init__(self) -> None:
        whole_number("length", self.length, 1)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        values = sample.get(self.field)
        if values is None or not getattr(values, "ndim", 0):
            raise UsageError(
                f"RandomCrop needs an array {self.field!r}, but got {list(sample)}. Pass field=."
            )
        if len(values) < self.length:
            raise UsageError(
                f"RandomCrop needs {self.length:,} rows of {self.field!r}, but there are "
                f"{len(values):,}. Leave short samples out with data.where(...)."
            )
        start = int(context().rng.integers(len(values) - self.length, endpoint=True))
        cropped = values[start : start + self.length]
        return updated(sample, {self.field: cropped}, {self.field: STACK})
