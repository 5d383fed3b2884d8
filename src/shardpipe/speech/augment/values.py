"""Augmentations that mask values or add noise to them, and keep the shape."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from shardpipe.errors import UsageError
from shardpipe.speech.augment.base import Augmentation, Draws
from shardpipe.speech.augment.ranges import Ranged, shown
from shardpipe.speech.augment.stretch import HOP_LIMITS, frame_ms

Domain = Literal["signal", "spectrogram", "features"]

# Negative sizes and deviations do no harm, and the common `stddev=0~0.5` reaches them.
_ANY = (-1e9, 1e9)
_MASKS = {"n": (0, 10_000), "size": _ANY}


def _masked(values: Tensor, axis: int, draws: Draws, width: Callable[[], int]) -> Tensor:
    size, masked = values.shape[axis], values.clone()
    for _ in range(draws.whole("n") if size > 1 else 0):
        clamped = min(max(width(), 1), size - 1)
        masked.narrow(axis, int(draws.rng.integers(size - clamped)), clamped).zero_()
    return masked


def _normal(values: Tensor, draws: Draws) -> Tensor:
    deviation = draws.number("stddev")
    return torch.from_numpy(draws.rng.standard_normal(values.shape, np.float32)).mul_(deviation)


@dataclass(frozen=True)
class FrequencyMask(Augmentation):
    """Set random frequency bands of a spectrogram to zero.

    Args:
        n: The number of bands.
        size: The bins in a band. Each band draws its own size, and covers at least one bin but
            never all.
        p: The chance that a sample is changed.
        epochs: The length of the training, for ranges. See `Augmentation`.
    """

    n: Ranged = 3
    size: Ranged = 2

    stage = "spectrogram"
    _ranged: ClassVar = _MASKS

    def _apply(self, values: Tensor, sample: Mapping[str, Any], draws: Draws) -> Tensor:
        return _masked(values, 1, draws, lambda: draws.whole("size"))


@dataclass(frozen=True)
class _InDomain(Augmentation):
    """An augmentation whose stage is its `domain`."""

    domain: Domain = field(default="spectrogram", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        domain = self.domain.lower() if isinstance(self.domain, str) else None
        if domain not in get_args(Domain):
            raise UsageError(
                f"domain is {shown(self.domain)}. Use one of {', '.join(get_args(Domain))}."
            )
        object.__setattr__(self, "domain", domain)
        object.__setattr__(self, "stage", domain)


@dataclass(frozen=True)
class TimeMask(_InDomain):
    """Set random stretches of time to zero.

    Args:
        n: The number of stretches.
        size: The length of a stretch, in ms. Each stretch draws its own size, and covers at least
            one frame or audio sample but never all.
        hop_ms: The time between frames. The default is that of the stream's feature transform,
            or DeepSpeech's 20 for features that come from elsewhere.
        p: The chance that a sample is changed.
        epochs: The length of the training, for ranges. See `Augmentation`.
        domain: The stage: "signal", "spectrogram" or "features".
    """

    n: Ranged = 3
    size: Ranged = 10.0
    hop_ms: float | None = None

    _ranged: ClassVar = _MASKS
    _plain: ClassVar = {"hop_ms": HOP_LIMITS}

    def _apply(self, values: Tensor, sample: Mapping[str, Any], draws: Draws) -> Tensor:
        hop_ms = frame_ms(self.hop_ms)

        def width() -> int:
            ms = draws.number("size")
            return int(ms * sample["sample_rate"] / 1000 if values.ndim == 1 else ms / hop_ms)

        return _masked(values, 0, draws, width)


@dataclass(frozen=True)
class Dropout(_InDomain):
    """Set random values to zero.

    The others are not rescaled.

    Args:
        rate: The chance that a value is set to zero.
        p: The chance that a sample is changed.
        epochs: The length of the training, for ranges. See `Augmentation`.
        domain: The stage: "signal", "spectrogram" or "features".
    """

    rate: Ranged = 0.05

    _ranged: ClassVar = {"rate": (0, 1)}

    def _apply(self, values: Tensor, sample: Mapping[str, Any], draws: Draws) -> Tensor:
        rate = draws.number("rate")
        dropped = draws.rng.random(values.shape, np.float32) < rate
        return values.masked_fill(torch.from_numpy(dropped), 0)


@dataclass(frozen=True)
class Add(_InDomain):
    """Add Gaussian noise with mean 0.

    Args:
        stddev: The standard deviation of the noise.
        p: The chance that a sample is changed.
        epochs: The length of the training, for ranges. See `Augmentation`.
        domain: The stage: "signal", "spectrogram" or "features".
    """

    stddev: Ranged = 5.0
    domain: Domain = field(default="features", kw_only=True)

    _ranged: ClassVar = {"stddev": _ANY}

    def _apply(self, values: Tensor, sample: Mapping[str, Any], draws: Draws) -> Tensor:
        return _normal(values, draws).add_(values)


@dataclass(frozen=True)
class Multiply(_InDomain):
    """Multiply by Gaussian noise with mean 1.

    Args:
        stddev: The standard deviation of the noise.
        p: The chance that a sample is changed.
        epochs: The length of the training, for ranges. See `Augmentation`.
        domain: The stage: "signal", "spectrogram" or "features".
    """

    stddev: Ranged = 5.0
    domain: Domain = field(default="features", kw_only=True)

    _ranged: ClassVar = {"stddev": _ANY}

    def _apply(self, values: Tensor, sample: Mapping[str, Any], draws: Draws) -> Tensor:
        return _normal(values, draws).add_(1).mul_(values)
