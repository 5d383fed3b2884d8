"""The rule by which a field's pictures are delivered: as stored, or as a viewer shows them.

`Field.upright` is the rule. `Field.adjusted` says that it changes some picture, so readers of other
fields look for nothing, and releases that lack the rule can still read those.
"""

import functools
import re
from collections.abc import Mapping
from typing import Literal

import msgspec
from msgspec.structs import replace

from shardpipe.codecs.files import image, media
from shardpipe.format.manifest import Field
from shardpipe.format.record import Record

_MASK = re.compile(r"(mask|seg|segm|segmentation|semseg|trimap|matte|depth)s?(map)?")
_MAYBE_MASK = re.compile(r"(label|annotation|instance|semantic|panoptic|gt|alpha)s?(map)?")
_OF_TOKENS = {"attention", "attn", "token", "text", "loss", "assistant", "completion", "padding"}


@functools.lru_cache(maxsize=1024)
def mask_name(name: str) -> Literal["always", "if it fits", ""]:
    """Tell whether a field of this name, such as `gt_mask` or `seg.png`, lies on the image."""
    words = [w for w in re.findall("[a-z]+", name.lower()) if w not in (*media.KINDS, "npy", "map")]
    if not words or _OF_TOKENS.intersection(words):
        return ""
    if _MASK.fullmatch(words[-1]):
        return "always"
    is_likely = any(_MASK.fullmatch(word) or _MAYBE_MASK.fullmatch(word) for word in words)
    return "if it fits" if is_likely else ""


def is_picture(field: Field) -> bool:
    """Tell whether a field is decoded to one or more pictures."""
    is_named = media.KINDS.get(field.member.rpartition(".")[2]) == "image"
    return field.codec in ("image", "images") or (field.codec == "webdataset" and is_named)


def files(data: bytes, field: Field) -> list[bytes]:
    """Return the image files in a field's member."""
    return msgspec.msgpack.decode(data, type=list[bytes]) if field.codec == "images" else [data]


def look(data: bytes, field: Field) -> image.Look:
    """Return how a field delivers one of its files. What may be a mask never goes over white."""
    if not field.adjusted:
        return image.AS_STORED
    is_photo = field.codec == "image" or (field.codec == "images" and not mask_name(field.member))
    return image.Look(image.read_orientation(data), is_photo and image.has_alpha(data))


def marked(record: Record) -> Record:
    """Return a record whose fields say whether the rule changes its pictures.

    Raises:
        ValueError: If nothing shows which way up a mask was drawn.
    """
    changed = {
        name: replace(field, adjusted=True)
        for name, field in record.fields.items()
        if field.upright and _is_adjusted(record, field)
    }
    if not changed:
        return record
    _refuse_masks(record, "nothing shows which way up its {!r} was drawn", if_both_fit=True)
    return Record(record.key, record.members, {**record.fields, **changed}, record.columns)


def remeasured(record: Record, name: str) -> Record:
    """Fit a new sample to a field that gives pictures as stored. Its file stays as it is."""
    if name != "image" or record.fields[name].codec != "image":
        return record
    width, height = image.read_size(record.members[record.fields[name].member])
    columns = dict(record.columns)
    if (columns.get("height"), columns.get("width")) == (width, height):
        columns |= {"width": width, "height": height}
    return Record(record.key, record.members, record.fields, columns)


def redrawn(record: Record, name: str) -> Record:
    """Fit a stored sample to a field of the other rule: store the pixels that it gave, as PNG."""
    field = record.fields[name]
    if not _is_adjusted(record, field):
        return record
    _refuse_masks(record, "its {!r} would not be turned in this dataset", if_both_fit=False)
    made = [
        media.from_pil(image.decode_pil(each, look(each, field), rgb=field.codec != "webdataset"))
        for each in files(record.members[field.member], field)
    ]
    data = msgspec.msgpack.encode(made) if field.codec == "images" else made[0]
    return Record(record.key, {**record.members, field.member: data}, record.fields, record.columns)


def inherited(field: Field, known: Mapping[str, Field]) -> Field:
    """Give a field that an update adds the rule of the dataset's pictures."""
    rules = [each.upright for each in known.values() if is_picture(each)]
    return field if any(rules) or not rules else replace(field, upright=False)


def _is_adjusted(record: Record, field: Field) -> bool:
    data, viewed = record.members.get(field.member), replace(field, adjusted=True)
    return bool(data and any(look(each, viewed) != image.AS_STORED for each in files(data, field)))


def _refuse_masks(record: Record, cause: str, *, if_both_fit: bool) -> None:
    """Refuse a mask that has a turned image's stored size, and no orientation of its own."""
    own = record.fields.get("image")
    if not (own and own.upright and own.codec == "image" and own.member in record.members):
        return
    size = image.read_size(photo := record.members[own.member])
    if image.read_orientation(photo) == 1 or (
        if_both_fit and image.read_size(photo, upright=True) != size
    ):
        return
    for name, field in record.fields.items():
        data = record.members.get(field.member)
        if not (data and mask_name(name)):
            continue
        masks = files(data, field) if is_picture(field) else []
        if size[::-1] in ((field.shape or ())[:2], (field.shape or ())[-2:]) or any(
            image.read_size(each) == size and image.read_orientation(each) == 1 for each in masks
        ):
            raise ValueError(
                f"EXIF turns its image, and {cause.format(name)}. Store both upright, as "
                "PIL.ImageOps.exif_transpose makes an image"
            )
