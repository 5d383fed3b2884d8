"""The `webdataset` codec: decode a member by its extension, running no code unless trusted."""

import gzip
import io
import pickle
import zipfile
from typing import Any

import msgspec
import numpy as np
import torch

from shardpipe.codecs.files import image
from shardpipe.format.columns import INTEGERS
from shardpipe.format.scan import kind_of, npy_header

MAX_UNPACKED_BYTES = 512 << 20

_SAFE = INTEGERS | {"txt", "text", "transcript", "json", "jsn", "ten", "tb"}
_TOO_LARGE = f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB"


def decode_member(data: bytes, extension: str, *, trusted: bool) -> Any:
    """Return a member's value, or its bytes if the format is unknown or not safe to read."""
    try:
        if extension.endswith(".gz"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_UNPACKED_BYTES + 1)
            if len(data) > MAX_UNPACKED_BYTES:
                raise ValueError(_TOO_LARGE)
        return _decode(data, extension.removesuffix(".gz"), trusted)
    except Exception as error:  # each library has errors of its own
        raise ValueError(str(error) or type(error).__name__) from None


def _decode(data: bytes, extension: str, trusted: bool) -> Any:
    kind = kind_of(extension)
    if kind in ("mp", "msg"):
        return msgspec.msgpack.decode(data)
    if kind in _SAFE:
        from webdataset.autodecode import decoders

        if kind in ("ten", "tb"):
            _check_chunks(data)
            return _tensors(decoders[kind](data))
        return decoders[kind](data)
    if kind == "npy":
        return _array(data, trusted)
    if kind == "npz":
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(each.file_size for each in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError(_TOO_LARGE)
            names = archive.namelist()
            return {
                name.removesuffix(".npy"): _array(archive.read(name), trusted) for name in names
            }
    if trusted and kind in ("pkl", "pickle", "pyd"):
        return _tensors(pickle.loads(data))
    if trusted and kind == "pth":
        return _tensors(torch.load(io.BytesIO(data), map_location="cpu", weights_only=False))
    if kind == "image":  # such as a depth map, which 8 bits would ruin
        deep = image.decode_deep(data)
        return torch.from_numpy(image.decode(data) if deep is None else deep).permute(2, 0, 1)
    if kind == "audio":
        return decode_mono(data)
    return data


def decode_mono(data: bytes, stretch: slice | None = None) -> tuple[torch.Tensor, int]:
    """Return the mean of a recording's channels, or a stretch of it, and its rate."""
    from shardpipe.codecs.files import (
        audio,  # its libraries would delay a first batch of other data
    )

    values, rate = audio.decode_stretch(data, stretch) if stretch else audio.decode(data)
    return torch.from_numpy(values if values.ndim == 1 else values.mean(axis=0)), rate


def _array(data: bytes, trusted: bool) -> Any:
    if npy_header(data)[1].hasobject and not trusted:
        return data
    return _tensors(np.load(io.BytesIO(data), allow_pickle=trusted))


def _tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        native = value.dtype.newbyteorder("=")
        return torch.from_numpy(value.astype(native, order="C", copy=not value.flags.writeable))
    if type(value) in (list, tuple):
        return type(value)(map(_tensors, value))
    if type(value) is dict:
        return {key: _tensors(each) for key, each in value.items()}
    return value


def _check_chunks(data: bytes) -> None:
    """Refuse negative sizes, on which webdataset's decoder would loop forever."""
    at = 0
    while at < len(data):
        size = int.from_bytes(data[at + 8 : at + 16], "little")
        if at + 16 + size > len(data):
            raise ValueError("it is cut or damaged")
        at += 16 + size + -size % 64
