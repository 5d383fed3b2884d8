"""Turn members' bytes into the tensors, numbers and strings of a sample."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from shardpipe.dataset.members import decode_member, decode_mono
from shardpipe.format import image, npy
from shardpipe.format.manifest import TRUSTED_CODEC, Field


def decode_fields(
    fields: Mapping[str, Field], payload_of: Callable[[str], bytes | None], sample: dict[str, Any]
) -> None:
    """Add the fields to a sample, or raise ValueError with the one that does not decode."""
    documents: dict[str, Any] = {}
    for name, field in fields.items():
        payload = payload_of(field.member)
        if payload is None:
            continue
        try:
            if field.codec == "json":
                if field.member not in documents:
                    documents[field.member] = json.loads(payload)
                sample[name] = _json(documents[field.member][name], field)
            elif field.codec == "audio":
                mono, sample["sample_rate"] = decode_mono(payload)
                sample[name] = mono
            else:
                sample[name] = _DECODERS[field.codec](payload, field)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ValueError(f"its {field.member!r} does not decode: {error}") from None


def as_tensor(array: np.ndarray[Any, Any], field: Field) -> torch.Tensor:
    """Return a tensor of the field's type, which shares memory with a writable array of it."""
    if field.dtype == "bfloat16":
        return torch.from_numpy(array.copy()).bfloat16()
    return torch.from_numpy(
        array.astype(field.dtype or array.dtype, copy=not array.flags.writeable)
    )


def _json(value: Any, field: Field) -> Any:
    if field.dtype is None or field.shape is None:
        return value
    if not field.shape:
        return float(value) if field.dtype.startswith("float") else value
    row = [size or 0 for size in field.shape[1:]]
    return torch.from_numpy(np.array(value, field.dtype).reshape(len(value), *row))


_DECODERS: dict[str, Callable[[bytes, Field], Any]] = {
    "array": lambda payload, field: as_tensor(npy.decode(payload, field), field),
    "bytes": lambda payload, _: payload,
    "image": lambda payload, _: torch.from_numpy(image.decode(payload)).permute(2, 0, 1),
    "text": lambda payload, _: payload.decode(),
    "webdataset": lambda payload, field: decode_member(payload, field.member, trusted=False),
    TRUSTED_CODEC: lambda payload, field: decode_member(payload, field.member, trusted=True),
}
