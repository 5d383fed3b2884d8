"""Transforms that replace a sample's `audio` by `features`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardpipe.dataset.sample import PAD, updated
from shardpipe.errors import UsageError
from shardpipe.speech import spectra
from shardpipe.stream.options import whole_number


@dataclass(frozen=True)
class LogMel:
    """Replace `audio` by `features` `[T, n_mels]`, with `T = 1 + N // hop_length`.

    The values are the natural log of torchaudio's `MelSpectrogram`, floored at 1e-10.
    """

    n_mels: int = 80
    n_fft: int = 400
    hop_length: int = 160

    def __post_init__(self) -> None:
        for name in ("n_mels", "n_fft", "hop_length"):
            whole_number(name, getattr(self, name), 1)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        if "audio" not in sample or "sample_rate" not in sample:
            raise UsageError(f"LogMel needs 'audio' and 'sample_rate', but got {list(sample)}.")
        features = spectra.log_mel(
            sample["audio"],
            sample["sample_rate"],
            n_mels=self.n_mels,
            n_fft=self.n_fft,
            hop_length=self.hop_length,
        )
        return updated(sample, {"features": features}, {"features": PAD}, drop=["audio"])
