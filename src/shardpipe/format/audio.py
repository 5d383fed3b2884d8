"""Audio bytes to samples and back.

Bad input raises `ValueError` with a short cause, to which callers add the file and the key.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
import soundfile
from miniaudio import ffi, lib
from numpy.typing import ArrayLike, NDArray

MAX_SAMPLES = 1 << 30
"""The most frames x channels in one recording: 18 hours of 16 kHz mono."""

_STREAMINFO_END = 42
# A WAV that was written to a pipe has a size at least this large in place of the real one.
_UNKNOWN_WAV_SIZE = 0x7FFF0000


class AudioHeader(NamedTuple):
    """What a recording says about itself."""

    frames: int
    sample_rate: int
    channels: int

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.frames / self.sample_rate


def read_header(data: bytes | memoryview) -> AudioHeader:
    """Return the header of a whole audio file, without decoding it if it states its length."""
    if _is_flac(data):
        return _flac_header(data)
    with _open_other(data) as file:
        return _checked(AudioHeader(file.frames, file.samplerate, file.channels))


def decode(data: bytes | memoryview) -> tuple[NDArray[np.float32], int]:
    """Return float32 samples in ±1, `[N]` for mono and `[channels, N]` otherwise, and the rate."""
    if _is_flac(data):
        header = _flac_header(data)
        samples = np.empty((header.frames, header.channels), np.float32)
        with _open_flac(data) as flac:
            out = ffi.from_buffer("float[]", samples)
            frames = lib.ma_dr_flac_read_pcm_frames_f32(flac, header.frames, out)
            frames += _count_rest(flac)
    else:
        with _open_other(data) as file:
            header = _checked(AudioHeader(file.frames, file.samplerate, file.channels))
            samples = file.read(header.frames, dtype="float32", always_2d=True)
            frames = len(samples)
    # dr_flac passes over a damaged frame in silence, so the count is the only sign of one.
    if frames != header.frames:
        raise ValueError(f"decodes to {frames:,} frames, but its header gives {header.frames:,}")
    if header.channels == 1:
        return samples.reshape(-1), header.sample_rate
    return np.ascontiguousarray(samples.T), header.sample_rate


def encode(samples: ArrayLike, sample_rate: int, container: Literal["wav", "flac"]) -> bytes:
    """Return a 16-bit file of `[N]` or `[channels, N]` samples: int16, or floats clipped to ±1."""
    if container not in ("wav", "flac"):
        raise ValueError(f"the audio container must be 'wav' or 'flac', not {container!r}")
    pcm = np.asarray(samples)
    if pcm.ndim not in (1, 2):
        raise ValueError(f"audio must be [N] or [channels, N], not {list(pcm.shape)}")
    if pcm.dtype.kind == "f":
        if np.isnan(pcm).any():
            raise ValueError("audio holds NaN")
        # libsndfile's own conversion scales by 32767, which would not undo `decode`.
        scaled = np.clip(pcm, -1, 1) * np.float32(32768)
        pcm = np.minimum(np.rint(scaled), 32767).astype(np.int16)
    elif pcm.dtype != np.int16:
        raise ValueError(f"audio must be floats in ±1 or int16, not {pcm.dtype}")
    if container == "flac" and pcm.size == 0:
        raise ValueError("empty audio cannot be written as FLAC")
    out = io.BytesIO()
    try:
        soundfile.write(out, pcm.T, sample_rate, "PCM_16", format=container)
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"cannot write {len(np.atleast_2d(pcm)):,} channels at {sample_rate:,} Hz"
            f" as {container}: {error.error_string}"
        ) from None
    return out.getvalue()


def _checked(header: AudioHeader) -> AudioHeader:
    if header.sample_rate <= 0:
        raise ValueError(f"its header gives a sample rate of {header.sample_rate}")
    samples = header.frames * header.channels
    if samples > MAX_SAMPLES:
        raise ValueError(f"its header gives {samples:,} samples, over the limit of {MAX_SAMPLES:,}")
    return header


def _is_flac(data: bytes | memoryview) -> bool:
    return data[:4] == b"fLaC"


def _flac_header(data: bytes | memoryview) -> AudioHeader:
    if len(data) < _STREAMINFO_END or data[4] & 0x7F or data[5:8] != b"\0\0\x22":
        raise ValueError("its FLAC header is cut or damaged")
    # 20 bits of rate, 3 of channels - 1, 5 of depth - 1 and 36 of frames.
    bits = int.from_bytes(data[18:26], "big")
    frames = bits & (1 << 36) - 1
    if frames == 0:  # An encoder that writes to a pipe cannot go back to fill in the length.
        with _open_flac(data) as flac:
            frames = _count_rest(flac)
    return _checked(AudioHeader(frames, bits >> 44, (bits >> 41 & 7) + 1))


@contextmanager
def _open_flac(data: bytes | memoryview) -> Iterator[Any]:
    with ffi.from_buffer(data) as source:
        flac = lib.ma_dr_flac_open_memory(source, len(source), ffi.NULL)
        if not flac:
            raise ValueError("its FLAC header is cut or damaged")
        try:
            yield flac
        finally:
            lib.ma_dr_flac_close(flac)


def _count_rest(flac: Any) -> int:
    return int(lib.ma_dr_flac_read_pcm_frames_f32(flac, MAX_SAMPLES + 1, ffi.NULL))


class _Bytes(io.BytesIO):
    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        # A damaged header can point before the start, and soundfile would print the traceback.
        return super().seek(max(offset, 0) if whence == io.SEEK_SET else offset, whence)


@contextmanager
def _open_other(data: bytes | memoryview) -> Iterator[soundfile.SoundFile]:
    if not len(data):
        raise ValueError("is empty")
    try:
        with soundfile.SoundFile(_Bytes(data)) as file:
            # libsndfile shortens a cut file to what is left, and says so only in its log.
            if re.search("Last page lacks an end-of-stream|Junk after the last", file.extra_info):
                raise ValueError("is cut: it does not end with a last Ogg page")
            cut = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info)
            if cut and int(cut[2]) < int(cut[1]) < _UNKNOWN_WAV_SIZE:
                raise ValueError(
                    f"holds {int(cut[2]):,} bytes of audio, but its header gives {int(cut[1]):,}"
                )
            yield file
    except soundfile.LibsndfileError as error:
        raise ValueError(f"is not readable audio ({error.error_string.rstrip('.')})") from None
