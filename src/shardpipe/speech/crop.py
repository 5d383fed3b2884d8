"""A transform that cuts a sequence to a fixed length."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardpipe.dataset.codecs import Encoded
from shardpipe.dataset.sample import STACK, context, updated
from shardpipe.errors import UsageError
from shardpipe.options import whole_number


@dataclass(frozen=True)
class RandomCrop:
    """Cut `field` to `length` along its first axis. Every start that fits is equally likely."""

    length: int
    field: str = "features"

    def __post_init__(self) -> None:
        whole_number("length", self.length, 1)

    @property
    def lazy_fields(self) -> dict[str, str]:
        """Only the crop is decoded."""
        return {self.field: "array"}

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        values = sample.get(self.field)
        shape: Any = getattr(values, "shape", ())
        if values is None or not len(shape):
            raise UsageError(
                f"RandomCrop needs an array {self.field!r}, but got {list(sample)}. Pass field=."
            )
        if shape[0] < self.length:
            raise UsageError(
                f"RandomCrop needs {self.length:,} rows of {self.field!r}, but there are "
                f"{shape[0]:,}. Leave short samples out with data.where(...)."
            )
        start = int(context().rng.integers(shape[0] - self.length, endpoint=True))
        rows = slice(start, start + self.length)
        cropped = values.decode(rows=rows) if isinstance(values, Encoded) else values[rows]
        return updated(sample, {self.field: cropped}, {self.field: STACK})
