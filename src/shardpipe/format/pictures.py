"""The rule by which a field's pictures are delivered: as stored, or as a viewer shows them.

`Field.upright` and `Field.palette` are the rule. `Field.adjusted` says that it changes some picture,
so readers of other fields look for nothing, and releases that lack the rule can still read those.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from shardpipe import codecs
from shardpipe.codecs.files import image
from shardpipe.codecs.image import look, mask_name
from shardpipe.format.manifest import Field
from shardpipe.format.record import Record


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
    if name != "image" or codecs.of(record.fields[name]).medium != "image":
        return record
    width, height = image.read_size(record.members[record.fields[name].member])
    columns = dict(record.columns)
    if (columns.get("height"), columns.get("width")) == (width, height):
        columns |= {"width": width, "height": height}
    return Record(record.key, record.members, record.fields, columns)


def redrawn(record: Record, name: str) -> Record:
    """Fit a stored sample to a field of the other rule: store the pixels that it gave, as PNG."""
    field = record.fields[name]
    if not _is_adjusted(record, replace(field, palette=bool(mask_name(name)))):
        return record
    _refuse_masks(record, "its {!r} would not be turned in this dataset", if_both_fit=False)
    codec = codecs.of(field)
    made = []
    for each in codec.files(record.members[field.member]):
        rgb = not codec.is_foreign or image.has_palette(each)
        made.append(image.decode_pil(each, look(each, field), rgb=rgb))
    data = codec.encode(name, codec.of_files(made), field).payload
    return Record(record.key, {**record.members, field.member: data}, record.fields, record.columns)


def inherited(field: Field, known: Mapping[str, Field]) -> Field:
    """Give a field that an update adds the rule of the dataset's pictures."""
    rules = [each.upright for each in known.values() if codecs.of(each).has_pictures(each)]
    return field if any(rules) or not rules else replace(field, upright=False, palette=False)


def _is_adjusted(record: Record, field: Field) -> bool:
    data, viewed = record.members.get(field.member), replace(field, adjusted=True)
    files = codecs.of(field).files(data) if data else []
    return any(look(each, viewed) != image.AS_STORED for each in files)


def _refuse_masks(record: Record, cause: str, *, if_both_fit: bool) -> None:
    """Refuse a mask that has a turned image's stored size, and no orientation of its own."""
    own = record.fields.get("image")
    if not (own and own.upright and codecs.of(own).medium == "image"):
        return
    if not (photo := record.members.get(own.member)) or image.read_orientation(photo) == 1:
        return
    size = image.read_size(photo)
    if if_both_fit and image.read_size(photo, upright=True) != size:
        return
    for name, field in record.fields.items():
        data = record.members.get(field.member)
        if not (data and mask_name(name)):
            continue
        codec = codecs.of(field)
        masks = codec.files(data) if codec.has_pictures(field) else []
        if size[::-1] in ((field.shape or ())[:2], (field.shape or ())[-2:]) or any(
            image.read_size(each) == size and image.read_orientation(each) == 1 for each in masks
        ):
            raise ValueError(
                f"EXIF turns its image, and {cause.format(name)}. Store both upright, as "
                "PIL.ImageOps.exif_transpose makes an image"
            )
