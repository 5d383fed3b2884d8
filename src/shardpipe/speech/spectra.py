"""Kernels for spectrograms."""

from functools import lru_cache

import torch
from torch import Tensor

from shardpipe.kernels import LogMelKernel

LOG_FLOOR = 1e-10

# Bounds the temporaries. Smaller chunks would fit the cache, but the extra calls cost as much.
_CHUNK_SAMPLES = 512 * 1024
_BAND_MELS = 16


def log_mel(
    audio: Tensor, rate: int, *, n_mels: int = 80, n_fft: int = 400, hop_length: int = 160
) -> Tensor:
    """Return the floored natural log of torchaudio's `MelSpectrogram` as `[T, n_mels]`.

    `audio` is float32 `[N]` on the CPU. Where it is too short to be reflected at its ends, which
    torchaudio refuses, it is padded with zeros.
    """
    kernel = _kernel(rate, n_mels, n_fft)
    if audio.is_cpu and (done := kernel(audio.detach().numpy(), hop_length)) is not None:
        return torch.from_numpy(done)
    hann, bands = _constants(rate, n_mels, n_fft)
    frames = centred(audio, n_fft).unfold(0, n_fft, hop_length)
    features = audio.new_empty(len(frames), n_mels)
    chunk = max(1, _CHUNK_SAMPLES // n_fft)
    with torch.inference_mode():
        for start in range(0, len(frames), chunk):
            spectrum = torch.fft.rfft(frames[start : start + chunk] * hann)
            squares = spectrum.view(torch.float32)
            squares.mul_(squares)
            outputs = features[start : start + chunk].split(_BAND_MELS, dim=1)
            for (columns, weights), out in zip(bands, outputs, strict=True):
                torch.mm(squares[:, columns], weights, out=out)
    return features.clamp_(min=LOG_FLOOR).log_()


def log_mel_batch(
    audio: Tensor, lengths: Tensor, rate: int, *, n_mels: int, n_fft: int, hop_length: int
) -> tuple[Tensor, Tensor]:
    """Return `log_mel` of each row of a zero-padded batch, padded with zeros, and the lengths.

    It runs on any device, and never waits for it.
    """
    half, ends = n_fft // 2, lengths.to(audio.device, non_blocking=True)[:, None]
    padded = torch.nn.functional.pad(audio, (half, max(half, n_fft - half - audio.shape[1])))
    steps, reflects = torch.arange(half, device=audio.device), ends > half
    mirrored = (2 * half - steps).clamp(max=padded.shape[1] - 1)
    before = padded.gather(1, mirrored.expand(len(audio), -1))
    after = padded.gather(1, (half + ends - 2 - steps).clamp(min=0))
    padded[:, :half] = before * reflects
    padded.scatter_(1, half + ends + steps, after * reflects)
    hann, filters = _on_device(rate, n_mels, n_fft, audio.device)
    with torch.autocast(audio.device.type, enabled=False):
        features = (power(padded, hann, hop_length) @ filters).clamp_(min=LOG_FLOOR).log_()
    frames = 1 + (lengths + 2 * half - n_fft).clamp(min=0) // hop_length
    counts = frames.to(audio.device, non_blocking=True)  # the lengths may have been kept on the CPU
    beyond = torch.arange(features.shape[1], device=audio.device) >= counts[:, None]
    return features.masked_fill_(beyond[..., None], 0), frames


def power(audio: Tensor, weights: Tensor, hop_length: int) -> Tensor:
    """Return the squared magnitudes `[..., T, bins]` of all whole frames, each times `weights`."""
    spectrum = torch.fft.rfft(audio.unfold(-1, len(weights), hop_length) * weights)
    if not spectrum.is_cpu:
        return torch.view_as_real(spectrum).square_().sum(-1)
    squares = spectrum.view(torch.float32).square_().numpy()
    return torch.from_numpy(squares[..., ::2] + squares[..., 1::2])  # torch is slower with strides


@lru_cache(maxsize=16)
def window(name: str, size: int, gain: float) -> Tensor:
    """Return a periodic "hann" or "hamming" window, times a gain."""
    make = {"hann": torch.hann_window, "hamming": torch.hamming_window}[name]
    return (make(size, dtype=torch.float64) * gain).float()


def centred(audio: Tensor, n_fft: int) -> Tensor:
    """Pad half a window at each end: by reflection or, where that cannot be, with zeros."""
    half = n_fft // 2
    if len(audio) <= half:
        return torch.nn.functional.pad(audio, (half, max(half, n_fft - half - len(audio))))
    # Several times faster than torch's own reflection padding.
    return torch.cat([audio[1 : half + 1].flip(0), audio, audio[-half - 1 : -1].flip(0)])


@lru_cache(maxsize=16)
def _kernel(rate: int, n_mels: int, n_fft: int) -> LogMelKernel:
    hann, filters = _on_device(rate, n_mels, n_fft, torch.device("cpu"))
    return LogMelKernel(hann.numpy(), filters.numpy(), LOG_FLOOR)


@lru_cache(maxsize=16)
def _constants(rate: int, n_mels: int, n_fft: int) -> tuple[Tensor, list[tuple[slice, Tensor]]]:
    """Return the window, and the filterbank as bands that leave out most of its zeros."""
    hann, filters = _on_device(rate, n_mels, n_fft, torch.device("cpu"))
    # With each row doubled, the product also adds the squared real and imaginary parts.
    filters = filters.repeat_interleave(2, dim=0)
    bands = []
    for band in filters.split(_BAND_MELS, dim=1):
        used = band.any(dim=1).nonzero().flatten().tolist() or [0]
        rows = slice(used[0], used[-1] + 1)
        bands.append((rows, band[rows].contiguous()))
    return hann, bands


@lru_cache(maxsize=16)
def _on_device(rate: int, n_mels: int, n_fft: int, device: torch.device) -> tuple[Tensor, Tensor]:
    from torchaudio.functional import melscale_fbanks

    filters = melscale_fbanks(n_fft // 2 + 1, 0.0, float(rate // 2), n_mels, rate)
    return torch.hann_window(n_fft, dtype=torch.float32).to(device), filters.float().to(device)
