"""Mix in noise from a dataset."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from shardpipe import system
from shardpipe.errors import UsageError
from shardpipe.reading import opening
from shardpipe.reading.dataset import Dataset, view_of
from shardpipe.speech.augment.base import Augmentation, Draws, Ranged, ranged
from shardpipe.speech.augment.sound import peak_of, with_peak
from shardpipe.speech.waveform import as_float, mono, resample

_CACHED_SECONDS = 1000  # in each process: 64 MB at 16 kHz
_MOST_CACHED_CLIPS = 4096


class _Loop:
    """A dataset's clips back to back, without end."""

    def __init__(self, data: Dataset) -> None:
        if "audio" not in view_of(data).batching:
            raise UsageError(f"The noise set {data} has no 'audio'. Give a dataset of recordings.")
        durations = view_of(data).numbers("duration") if len(data) else np.empty(0)
        audible = np.flatnonzero(durations > 0)
        if not len(audible):
            raise UsageError(
                f"The noise set {data} is empty, or all of its clips are. Give a dataset with "
                "some sound in it."
            )
        self._data = data.take(audible).select_fields(["audio", "sample_rate"])
        self._edges = np.concatenate([[0.0], np.cumsum(durations[audible], dtype=np.float64)])
        fitting = _CACHED_SECONDS / durations[audible].max()
        self._cached_clips = int(np.clip(fitting, 1, _MOST_CACHED_CLIPS))
        view_of(self._data).load()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_clip"}

    @system.cached_property
    def _clip(self) -> Callable[[int, int], Tensor]:
        return functools.lru_cache(self._cached_clips)(functools.partial(_decoded, self._data))

    def play(self, start: float, count: int, rate: int) -> Tensor:
        """Return `count` samples, starting at the fraction `start` of the loop's duration."""
        seconds, clips = start * self._edges[-1], len(self._data)
        first = int(self._edges[:-1].searchsorted(seconds, "right")) - 1
        clip, offset = self._clip(first, rate), int((seconds - self._edges[first]) * rate)
        pieces, missing = [], count
        for step in range(clips + 1):
            if 0 < step < clips:
                piece = self._clip((first + step) % clips, rate)
            else:
                piece = clip[:offset] if step else clip[offset:]
            pieces.append(piece[:missing])
            if not (missing := missing - len(pieces[-1])):
                return torch.cat(pieces)
        return torch.from_numpy(np.resize(torch.cat(pieces).numpy(), count))


def _decoded(data: Dataset, position: int, rate: int) -> Tensor:
    sample = data[position]
    return resample(as_float(mono(sample["audio"])), int(sample["sample_rate"]), rate)


@dataclass(frozen=True)
class Overlay(Augmentation):
    """Mix noise from a dataset into `audio`, which keeps its peak level.

    The clips play back to back in a loop, resampled to the audio's rate. Each sample draws its
    start uniformly over their duration. A clip is decoded whole when any of it is needed, and each
    worker keeps about 1,000 seconds of clips, so they should be about as long as the speech. A
    damaged clip is an error, whatever `max_errors` says.

    Args:
        source: A dataset of recordings, or its path, URL or pattern. Pass an opened dataset to use
            storage options or a view. A CSV or SDB must be converted first.
        snr: How many dB the peak of the noise lies below that of the speech.
        layers: How many stretches of noise are added together.
        p, epochs: As in `Augmentation`.

    Raises:
        ShardpipeError: If the source has no audio.
    """

    source: Dataset | str | os.PathLike[str] = field(repr=False)  # a URL may hold credentials
    snr: Ranged = ranged(3.0, -200, 200)
    layers: Ranged = ranged(1, 0, 100)

    stage = "sample"
    _loop: ClassVar[_Loop]

    def __post_init__(self) -> None:
        super().__post_init__()
        data = self.source
        if isinstance(data, str | os.PathLike):
            if os.fspath(data).lower().endswith((".csv", ".sdb")) and not os.path.isdir(data):
                raise UsageError(
                    "source is a CSV or SDB collection. Make a dataset of it with `shardpipe "
                    "convert deepspeech SRC OUT`, and give OUT."
                )
            data = opening.open(data)
        object.__setattr__(self, "_loop", _Loop(data))

    def _apply(self, values: Tensor, sample: Mapping[str, Any], draws: Draws) -> Tensor:
        snr, layers = draws.number("snr"), draws.whole("layers")
        if not layers:
            return values
        rate, peak = int(sample["sample_rate"]), peak_of(values)
        played = self._loop.play(draws.rng.random(), layers * len(values), rate)
        noise = with_peak(played.view(layers, -1).sum(0), peak * 10 ** (-snr / 20))
        return with_peak(noise.add_(values), peak).clamp_(-1, 1)
