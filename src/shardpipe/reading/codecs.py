"""Turn members' bytes into the tensors, numbers and strings of a sample."""

import json
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.codecs.field import Pairs
from shardpipe.codecs.files import image, npy
from shardpipe.codecs.files.media import is_pil, rate_key
from shardpipe.errors import ShardpipeError, Skip, UndecodableError
from shardpipe.format import pictures
from shardpipe.format.manifest import TRUSTED_CODEC, Field
from shardpipe.reading.members import decode_member, decode_mono
from shardpipe.reading.view import Decoder


class Encoded(NamedTuple):
    """A field whose decoding is put off, for a stage that can do with less than all of it."""

    data: Any
    field: Field

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array, an image or a recording, which its header gives."""
        try:
            if self.field.codec == "image":
                return 3, *image.read_size(self.data, upright=self.field.adjusted)[::-1]
            if self.field.codec == "audio":
                from shardpipe.codecs.files import audio

                return (audio.read_header(self.data).frames,)
            return npy.decode(self.data, self.field).shape
        except _BAD_DATA as error:
            raise _undecodable(self.field, str(error)) from None

    def decode(self, **request: Any) -> Any:
        """Return the value, or only what the field's codec is asked for, such as some `rows`."""
        try:
            return _CODECS[self.field.codec](self.data, self.field, **request)
        except _BAD_DATA as error:
            raise _undecodable(self.field, str(error)) from None

    def fields(self, name: str, **request: Any) -> dict[str, Any]:
        """As `decode`, but as a sample's fields, where a recording has its rate beside it."""
        value = self.decode(**request)
        if type(value) is _Recording:
            return {name: value.samples, rate_key(name): value.rate}
        return {name: value}


class AdjustedFile(bytes):
    """An image file's bytes as they are stored, and what its dataset does to their pixels."""

    look: image.Look


class RawKeypoints(list[Any]):
    """COCO's `keypoints`, from a dataset that knows which are left and right."""

    swap: Pairs | None


class _Recording(NamedTuple):
    samples: torch.Tensor
    rate: int


def decode_fields(
    fields: Mapping[str, Field],
    payload_of: Callable[[str], Any],
    sample: dict[str, Any],
    decoders: Mapping[str, Decoder] = {},
    lazy: Container[str] = (),
) -> None:
    """Add the fields to a sample, those in `lazy` as `Encoded`.

    Raises:
        UndecodableError: If a member does not decode.
        Skip: If a user's decoder raises it.
    """
    documents: dict[str, Any] = {}  # several fields share one JSON member
    for name, field in fields.items():
        data = payload_of(field.member)
        if data is None:
            continue
        decoder = decoders.get(name, field.codec)
        if name in lazy and _decodes_in_part(data, field):
            sample[name] = Encoded(data, field)
        elif not isinstance(decoder, str):
            sample[name] = _call_users(decoder, data, field)
        else:
            try:
                if decoder != "json":
                    value = _CODECS[decoder](data, field)
                else:
                    if field.member not in documents:
                        documents[field.member] = json.loads(data)
                    value = _typed(documents[field.member][name], field)
            except _BAD_DATA as error:
                raise _undecodable(field, str(error)) from None
            if type(value) is _Recording:
                value, sample[rate_key(name)] = value
            sample[name] = value
    if (photo := fields.get("image")) is None or "image" not in sample:
        return
    if photo.adjusted and decoders.get("image") in (None, "pil"):
        names = [name for name in fields if decoders.get(name) in (None, "pil")]
        _align_masks(sample, payload_of(photo.member), names)
    if not photo.upright and "boxes" in sample and type(pixels := sample["image"]) is torch.Tensor:
        data = payload_of(photo.member)
        # In the first release's detection sets, a TIFF's boxes and size are those of it upright.
        if data[:2] in (b"II", b"MM") and pixels.shape[1] == sample.get("width") != pixels.shape[2]:
            sample["image"] = torch.from_numpy(image.decode_turned(data)).permute(2, 0, 1)


def as_tensor(array: NDArray[Any], field: Field) -> torch.Tensor:
    """Return a tensor of the field's type, which shares memory with a writable array of it."""
    if field.dtype == "bfloat16":
        return torch.from_numpy(array.copy()).bfloat16()
    return torch.from_numpy(
        array.astype(field.dtype or array.dtype, copy=not array.flags.writeable)
    )


def _align_masks(sample: dict[str, Any], photo: bytes, names: list[str]) -> None:
    """Turn with the image the masks whose size shows that they were drawn on its stored pixels."""
    orientation, (width, height) = image.read_orientation(photo), image.read_size(photo)

    def aligned(mask: Any) -> Any:
        if isinstance(mask, list):
            return list(map(aligned, mask))
        shape = (mask.height, mask.width) if is_pil(mask) else tuple(getattr(mask, "shape", ()))
        if shape[-2:] == (height, width):
            return image.turned(mask, orientation)
        is_interleaved = len(shape) == 3 and shape[:2] == (height, width)
        return aligned(mask.permute(2, 0, 1)).permute(1, 2, 0) if is_interleaved else mask

    if orientation > 4 and width != height:
        sample |= {n: aligned(sample[n]) for n in names if n in sample and pictures.mask_name(n)}


def _decodes_in_part(data: bytes, field: Field) -> bool:
    """Tell whether to put off a member's decoding, where a stage has offered to do it."""
    if field.codec == "audio":  # MP3 and Ogg decoders carry state from the start of the file
        return data[:4] in (b"fLaC", b"RIFF")
    return field.codec != "image" or data[:2] not in (b"II", b"MM")  # a TIFF may have to be turned


def _call_users(decoder: Callable[[bytes], Any], data: bytes, field: Field) -> Any:
    try:
        return decoder(data)
    except (Skip, ShardpipeError, MemoryError, ImportError):
        raise
    except Exception as error:  # each library has errors of its own for bad data
        raise _undecodable(field, f"{type(error).__name__}: {error}") from error


def _undecodable(field: Field, cause: str) -> UndecodableError:
    return UndecodableError(f"its {field.member!r} does not decode: {cause}")


def _typed(value: Any, field: Field) -> Any:
    if field.swap is not None and isinstance(value, list):
        value = RawKeypoints(value)
        value.swap = field.swap
    if field.dtype is None or field.shape is None:
        return value
    if not field.shape:
        return float(value) if field.dtype.startswith("float") else value
    row = [size or 0 for size in field.shape[1:]]
    return torch.from_numpy(np.array(value, field.dtype).reshape(len(value), *row))


def _array(data: bytes, field: Field, rows: Any = ...) -> torch.Tensor:
    return as_tensor(npy.decode(data, field)[rows], field)


def _image(data: bytes, field: Field, **request: Any) -> torch.Tensor:
    pixels = image.decode(data, pictures.look(data, field), **request)
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _bytes(data: bytes, field: Field) -> bytes:
    if field.codec != "image" or (look := pictures.look(data, field)) == image.AS_STORED:
        return data
    file = AdjustedFile(data)
    file.look = look
    return file


def _member(data: bytes, field: Field) -> Any:
    value = decode_member(data, field.member, trusted=field.codec == TRUSTED_CODEC)
    return image.turned(value, image.read_orientation(data)) if field.adjusted else value


def _raw(data: bytes, field: Field) -> torch.Tensor | _Recording:
    try:
        image.read_size(data)
    except ValueError:
        if field.codec == "image":
            raise
        from shardpipe.codecs.files import (
            audio,  # its libraries would delay a first batch of images
        )

        samples, rate = audio.decode(data)
        return _Recording(torch.from_numpy(np.atleast_2d(samples)), rate)
    return torch.from_numpy(image.decode_raw(data)).permute(2, 0, 1)


def _pil(data: bytes, field: Field) -> Any:
    rgb, files = field.codec in ("image", "images"), pictures.files(data, field)
    images = [image.decode_pil(each, pictures.look(each, field), rgb=rgb) for each in files]
    return images if field.codec == "images" else images[0]


def _image_list(data: bytes, field: Field) -> list[torch.Tensor]:
    return [_image(each, field) for each in pictures.files(data, field)]


_BAD_DATA = ValueError, TypeError, KeyError, RecursionError
_CODECS: dict[str, Callable[..., Any]] = {
    "array": _array,
    "audio": lambda data, _, rows=None: _Recording(*decode_mono(data, rows)),
    "bytes": _bytes,
    "column": _typed,
    "image": _image,
    "images": _image_list,
    "pil": _pil,
    "raw": _raw,
    "text": lambda data, _: data.decode(),
    "webdataset": _member,
    TRUSTED_CODEC: _member,
    npy.ROWS_CODEC: as_tensor,
    npy.PACKED_CODEC: lambda data, field: as_tensor(data, field) if field.shape else int(data),
}
