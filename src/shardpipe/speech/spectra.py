"""The CPU kernel for log-mel spectrograms."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

LOG_FLOOR = 1e-10

# Bounds the temporaries. Chunks that fit the level-2 cache lose as much in calls as they gain.
_CHUNK_SAMPLES = 512 * 1024
_BAND_MELS = 16


def log_mel(
    audio: Tensor, sample_rate: int, *, n_mels: int = 80, n_fft: int = 400, hop_length: int = 160
) -> Tensor:
    """Return the floored natural log of torchaudio's `MelSpectrogram` as `[T, n_mels]`.

    `audio` is float32 `[N]` on the CPU. Where it is too short to be reflected at its ends, which
    torchaudio refuses, it is padded with zeros.
    """
    if audio.ndim != 1:
        raise ValueError(f"log-mel needs mono audio of shape [N], not {list(audio.shape)}")
    window, bands = _constants(sample_rate, n_mels, n_fft)
    frames = _pad(audio, n_fft).unfold(0, n_fft, hop_length)
    features = audio.new_empty(len(frames), n_mels)
    chunk = max(1, _CHUNK_SAMPLES // n_fft)
    with torch.inference_mode():
        for start in range(0, len(frames), chunk):
            spectrum = torch.fft.rfft(frames[start : start + chunk] * window)
            squares = spectrum.view(torch.float32)
            squares.mul_(squares)
            outputs = features[start : start + chunk].split(_BAND_MELS, dim=1)
            for (columns, weights), out in zip(bands, outputs, strict=True):
                torch.mm(squares[:, columns], weights, out=out)
    return features.clamp_(min=LOG_FLOOR).log_()


def _pad(audio: Tensor, n_fft: int) -> Tensor:
    half = n_fft // 2
    if len(audio) <= half:
        return torch.nn.functional.pad(audio, (half, max(half, n_fft - half - len(audio))))
    # Several times faster than torch's own reflection padding.
    return torch.cat([audio[1 : half + 1].flip(0), audio, audio[-half - 1 : -1].flip(0)])


@lru_cache(maxsize=16)
def _constants(
    sample_rate: int, n_mels: int, n_fft: int
) -> tuple[Tensor, list[tuple[slice, Tensor]]]:
    """Return the window, and the filterbank as bands that leave out most of its zeros."""
    from torchaudio.functional import melscale_fbanks

    filters = melscale_fbanks(n_fft // 2 + 1, 0.0, float(sample_rate // 2), n_mels, sample_rate)
    # With each row doubled, the product also adds the squared real and imaginary parts.
    filters = filters.float().repeat_interleave(2, dim=0)
    bands = []
    for band in filters.split(_BAND_MELS, dim=1):
        used = band.any(dim=1).nonzero().flatten().tolist() or [0]
        rows = slice(used[0], used[-1] + 1)
        bands.append((rows, band[rows].contiguous()))
    return torch.hann_window(n_fft, dtype=torch.float32), bands
