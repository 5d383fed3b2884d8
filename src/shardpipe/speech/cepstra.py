"""Kernels for the two kinds of MFCC: python_speech_features' and TensorFlow's."""

import functools

import numpy as np
import torch
from torch import Tensor

_EPSILON = float(np.finfo(np.float64).eps)
_PRE_EMPHASIS, _LIFTER = 0.97, 22
_TF_FILTERS, _TF_LOWEST, _TF_FLOOR = 40, 20.0, 1e-12


def htk_style(signal: Tensor, rate: int, count: int, window: int, hop: int, n_fft: int) -> Tensor:
    """Return python_speech_features' `mfcc` of a float64 signal, with `count` filters too."""
    frames = 1 + -(-max(0, len(signal) - window) // hop)
    emphasised = signal.new_zeros(max(len(signal), (frames - 1) * hop + window))
    emphasised[: len(signal)] = signal
    emphasised[1 : len(signal)].sub_(signal[:-1], alpha=_PRE_EMPHASIS)
    squares = torch.fft.rfft(emphasised.unfold(0, window, hop), n_fft).view(torch.float64).square_()
    filters, cosines = _htk_constants(rate, max(count, 26), count, n_fft)
    logs = squares @ filters
    logs.masked_fill_(logs == 0, _EPSILON).log_()
    result: Tensor = logs[:, :-1] @ cosines
    result[:, 0] = logs[:, -1]
    return result.float()


@functools.lru_cache(maxsize=8)
def _htk_constants(rate: int, filters: int, count: int, n_fft: int) -> tuple[Tensor, Tensor]:
    mels = np.linspace(0, 2595 * np.log10(1 + rate / 2 / 700), filters + 2)
    edges = np.floor((n_fft + 1) * 700 * (10 ** (mels / 2595) - 1) / rate)
    bins = np.arange(n_fft // 2 + 1)[:, None]
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    rising = (bins - low) / np.maximum(peak - low, 1)
    falling = (high - bins) / np.maximum(high - peak, 1)
    bank = np.where(bins < peak, rising, falling).clip(0)
    # One more column sums the frame's energy; doubled rows add real and imaginary squares.
    bank = np.hstack([bank, np.ones_like(bins)]).repeat(2, axis=0) / n_fft
    lifter = 1 + _LIFTER / 2 * np.sin(np.pi * np.arange(count) / _LIFTER)
    return torch.from_numpy(bank), torch.from_numpy(_cosines(filters, count) * lifter)


def tensorflow_style(magnitudes: Tensor, rate: int, count: int) -> Tensor:
    """Return TensorFlow's `Mfcc`, given the square root of its input `[T, bins]`."""
    filters, cosines = _tensorflow_constants(rate, magnitudes.shape[1], count)
    return (magnitudes @ filters).clamp_(min=_TF_FLOOR).log_() @ cosines


@functools.lru_cache(maxsize=8)
def _tensorflow_constants(rate: int, bins: int, count: int) -> tuple[Tensor, Tensor]:
    spacing = rate / 2 / (bins - 1)
    mels = 1127 * np.log1p(np.append(np.arange(bins) * spacing, _TF_LOWEST) / 700)
    places = (mels[:-1] - mels[-1]) / (mels[-2] - mels[-1]) * (_TF_FILTERS + 1)
    bank = (1 - np.abs(places[:, None] - np.arange(1, _TF_FILTERS + 1))).clip(0)
    bank[: int(1.5 + _TF_LOWEST / spacing)] = 0
    return torch.from_numpy(bank).float(), torch.from_numpy(_cosines(_TF_FILTERS, count)).float()


def _cosines(filters: int, count: int) -> np.ndarray[tuple[int, ...], np.dtype[np.float64]]:
    angles = np.pi / filters * np.outer(np.arange(filters) + 0.5, np.arange(count))
    return np.asarray(np.sqrt(2 / filters) * np.cos(angles))
