"""`--max-side` and `--sample-rate`: reduce the media of any source's records as they are read."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from shardpipe.codecs.files import audio, image, media
from shardpipe.codecs.files.transcoding import Target, lossless_container
from shardpipe.errors import DataError, UsageError
from shardpipe.format.encode import to_json
from shardpipe.format.record import Record
from shardpipe.writing.annotations import moved
from shardpipe.writing.source import Found, Note, Source

#: Names of fields and JSON keys that may hold positions in an image.
_POSITIONS = r"b?box(es)?|objects?|masks?|keypoints|segmentation|polygons?|[xy]_?(min|max|1|2)"
_POSITION_KEY = re.compile(rf'"({_POSITIONS})"\s*:'.encode(), re.IGNORECASE)


def reduced(source: Source, max_side: int | None, sample_rate: int | None) -> Source:
    """Return a source whose images and recordings are within the limits that are given."""
    limits = {"max_side": max_side, "sample_rate": sample_rate}
    if not (given := {name: value for name, value in limits.items() if value}):
        return source
    return dataclasses.replace(
        source,
        read=functools.partial(_read, source.read, source.name, source.kind, max_side, sample_rate),
        sizes="weights",
        earlier=None,
        computes=True,
        options=source.options | given,
    )


def _read(
    read: Callable[[Any], Iterable[Found]],
    name: str,
    kind: str,
    side: int | None,
    rate: int | None,
    payload: Any,
) -> Iterator[Found]:
    for found in read(payload):
        if not isinstance(found, Record):
            yield found
            continue
        try:
            if side:
                _check_can_shrink(found, kind)
            record = _shrunk(found, side) if side else found
            record = _resampled(record, rate) if rate else record
        except UsageError:
            raise
        except ValueError as error:
            yield DataError(f"{name}, sample {found.key!r}: {error}. Replace or remove it.")
            continue
        yield record
        yield Note("samples whose media were written anew", int(record is not found))


def _check_can_shrink(record: Record, kind: str) -> None:
    """Refuse a sample whose other fields may hold positions in its image.

    Only in detection sets is their form known, so that they can be scaled too.
    """
    own = record.fields.get("image")
    if own is None or own.codec != "image":
        raise UsageError("The samples have no `image` file. Leave out --max-side.")
    for name, field in record.fields.items() if kind != "detection" else ():
        suffix = field.member.rpartition(".")[2]
        if suffix == "json" and (key := _POSITION_KEY.search(record.members[field.member])):
            name = key[1].decode()
        is_image = field.codec == "images" or media.KINDS.get(suffix) == "image"
        if field.member != own.member and (is_image or re.fullmatch(_POSITIONS, name.lower())):
            raise UsageError(
                f"The field {name!r} would not follow a smaller image. Leave out --max-side."
            )


def _shrunk(record: Record, side: int) -> Record:
    data, upright = record.members[record.fields["image"].member], record.fields["image"].upright
    if max(old := image.read_size(data, upright=upright)) <= side:
        return record
    picture, extension = image.shrunk(data, side), media.measure("image", data).extension
    kept = {name: picture.info[name] for name in ("exif", "icc_profile") if picture.info.get(name)}
    kept = image.orientation_option(image.read_orientation(data)) | kept  # a TIFF has no "exif"
    if picture.mode == "CMYK":
        kept.pop("icc_profile", None)
    data = media.from_pil(picture, extension if extension in ("jpg", "webp") else None, **kept)
    new = media.measure("image", data, upright=upright)
    size = new.columns["width"], new.columns["height"]
    return _replaced(record, "image", new, lambda values: moved(values, old, size))


def _resampled(record: Record, rate: int) -> Record:
    names = [name for name, field in record.fields.items() if field.codec == "audio"]
    if not names:
        raise UsageError("The samples have no audio file. Leave out --sample-rate.")
    for name in names:
        data = record.members[record.fields[name].member]
        if (form := audio.read_form(data)).header.sample_rate != rate:
            if form.extension in ("mp3", "ogg", "opus"):  # 16 bits are enough for lossy audio
                form = form._replace(depth=16)
            data = Target(lossless_container([form], rate), rate).rewrite(data, form)
            record = _replaced(record, name, media.measure("audio", data), dict)
    return record


def _replaced(
    record: Record,
    name: str,
    new: media.Media,
    follow: Callable[[Mapping[str, Any]], dict[str, Any]],
) -> Record:
    """Return a record with another file in a field, and with all that describes it up to date."""
    old, members = record.fields[name].member, dict(record.members)
    member = "".join([*old.rpartition(".")[:2], new.extension])
    member = old if member in members or new.kind == "image" else member
    del members[old]
    members[member] = new.data
    fields = {
        n: replace(f, member=member) if f.member == old else f for n, f in record.fields.items()
    }
    measured = new.columns if name == new.kind else {}
    for each in {field.member for field in fields.values() if field.codec == "json"}:
        document = json.loads(members[each])
        current = {n: value for n, value in measured.items() if n in document and n != "duration"}
        members[each] = to_json(follow(document) | current)
    return Record(record.key, dict(sorted(members.items())), fields, {**record.columns, **measured})
