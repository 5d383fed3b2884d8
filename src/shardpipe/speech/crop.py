"""A transform that cuts a sequence to a fixed length."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardpipe.codecs.files.media import rate_key
from shardpipe.errors import UsageError
from shardpipe.options import Sized
from shardpipe.reading.codecs import Encoded
from shardpipe.reading.sample import STACK, context, updated
from shardpipe.speech.waveform import check_single, has_channels


@dataclass(frozen=True)
class RandomCrop(Sized):
    """Cut a random stretch of fixed length from a field.

    It cuts along time: the first axis, or the last of audio that is `[channels, N]`. Every start
    that fits is equally likely.

    As a stream's first transform, it decodes only that stretch of an array or of a FLAC or WAV
    file. Damage that the file had before its conversion then shows only within the stretch.

    Args:
        length: The rows to keep; for audio, the samples.
        field: What to cut, such as `"audio"`.

    Raises:
        ShardpipeError: If a sample is shorter than `length`.

    Example:
        >>> crop = sp.speech.RandomCrop(8000, "audio")
    """

    length: int
    field: str = "features"

    @property
    def lazy_fields(self) -> list[str]:
        """Only the crop is decoded."""
        return [self.field]

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        check_single(sample, self)
        values = sample.get(self.field)
        shape: Any = getattr(values, "shape", ())
        if values is None or not len(shape):
            raise UsageError(
                f"RandomCrop needs an array {self.field!r}, but got {list(sample)}. Pass field=."
            )
        axis = int(rate_key(self.field) in sample and has_channels(shape))
        if shape[axis] < self.length:
            if isinstance(values, Encoded):
                values.decode()  # which raises if it is the header that is damaged
            raise UsageError(
                f"RandomCrop needs {self.length:,} rows of {self.field!r}, but there are "
                f"{shape[axis]:,}. Leave short samples out with data.where(...)."
            )
        start = int(context().rng.integers(shape[axis] - self.length, endpoint=True))
        stretch = slice(start, start + self.length)
        rows = (..., stretch) if axis else stretch
        return updated(sample, {self.field: values[rows]}, {self.field: STACK})
