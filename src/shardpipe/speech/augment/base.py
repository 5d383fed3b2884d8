"""What all augmentations share: their chance, their ranges, and the field that they act on."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from torch import Tensor

from shardpipe.errors import UsageError
from shardpipe.options import whole_number
from shardpipe.reading.sample import PAD, context, updated
from shardpipe.speech.augment.ranges import Range, plain_number
from shardpipe.speech.features import features_of
from shardpipe.speech.waveform import audio_of

Stage = Literal["sample", "signal", "spectrogram", "features"]


class Draws(NamedTuple):
    """The random numbers of one augmentation on one sample.

    `clock` is the progress of the training, from 0 to 1.
    """

    rng: np.random.Generator
    clock: float
    ranges: Mapping[str, Range]

    def number(self, name: str) -> float:
        """Draw a parameter."""
        return self.ranges[name].draw(self.rng, self.clock)

    def whole(self, name: str) -> int:
        """Draw a parameter and round it."""
        return round(self.number(name))


@dataclass(frozen=True, kw_only=True)
class Augmentation(ABC):
    """The base class of the augmentations.

    An augmentation is a transform that is applied with the chance `p`.

    Each has a `stage`. The stages "sample" and "signal" act on mono `audio`, and "spectrogram"
    and "features" act on one sample's `features`, `[T, bins]`.

    Every number but `p`, `epochs`, `max_time` and `hop_ms` may be a range, given as a string.
    `"v~r"` is uniform from `v - r` to `v + r`. `"a:b"` moves from `a` at the start of the training
    to `b` at its end, and then stays there. `"a:b~r"` does both. Counts, rates and bins are
    rounded after the draw.

    Args:
        p: The chance that a sample is changed.
        epochs: The length of the training, which ranges `"a:b"` need.

    Raises:
        ShardpipeError: If a range cannot be read, or reaches unusable values.
    """

    p: float = 1.0
    epochs: int | None = None

    stage: ClassVar[Stage]
    #: The limits of the parameters that are ranges, and of those that are plain numbers.
    _ranged: ClassVar[Mapping[str, tuple[float, float]]] = {}
    _plain: ClassVar[Mapping[str, tuple[float, float]]] = {}
    _ranges: ClassVar[Mapping[str, Range]]
    _changes_length: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, limits in {"p": (0, 1), **self._plain}.items():
            if name != "hop_ms" or getattr(self, name) is not None:
                object.__setattr__(self, name, plain_number(name, getattr(self, name), *limits))
        if self.epochs is not None:
            whole_number("epochs", self.epochs, 1)
        ranges = {n: Range.of(n, getattr(self, n), *limits) for n, limits in self._ranged.items()}
        for name, each in ranges.items():
            if each.start != each.end and self.epochs is None:
                raise UsageError(
                    f"{name} goes from {each.start:g} to {each.end:g} over the training, whose "
                    "length is not known. Pass epochs=, the number of epochs."
                )
        object.__setattr__(self, "_ranges", ranges)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        name = "audio" if self.stage in ("sample", "signal") else "features"
        values = audio_of(sample, self)[0] if name == "audio" else features_of(sample, self)
        now = context()
        if now.rng.random() < self.p and values.numel():
            clock = min(1.0, (now.epoch + now.progress) / self.epochs) if self.epochs else 0.0
            draws = Draws(now.rng, clock, self._ranges)
            values = self._apply(values, sample, draws)
        if self._changes_length:
            return resized(sample, name, values)
        return updated(sample, {name: values})

    @abstractmethod
    def _apply(self, values: Tensor, sample: Mapping[str, Any], draws: Draws) -> Tensor:
        """Return new float32 values. Those given are not empty, and must not be changed."""


def resized(sample: Mapping[str, Any], name: str, values: Tensor) -> dict[str, Any]:
    """Return a sample with a sequence whose length may differ from now on."""
    lengths = {f"{name}_lengths": len(values)} if f"{name}_lengths" in sample else {}
    return updated(sample, {name: values, **lengths}, {name: PAD})
