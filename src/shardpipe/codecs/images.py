"""A list of pictures, stored as a MessagePack array of their files."""

from typing import Any

import msgspec
from msgspec.structs import replace

from shardpipe.codecs.base import Codec, Stored, misfit
from shardpipe.codecs.field import Field, member_for
from shardpipe.codecs.files import media
from shardpipe.codecs.image import Image, file_of, mask_name


class Images(Codec):
    """Each decodes as an `Image` does."""

    name = "images"
    forms = ("bytes", "pil")
    is_list = True
    takes_json = True  # the empty list

    def takes(self, name: str, value: Any) -> bool:
        if not (isinstance(value, (list, tuple)) and value):
            return False
        return isinstance(value[0], (bytes, media.Media)) or media.is_pil(value[0])

    def create(self, name: str, value: Any) -> Stored:
        files = [file_of(each) if self.takes(name, [each]) else None for each in value]
        field = Field(member_for(name, "msg"), self.name, "list", upright=True)
        return Stored(replace(field, palette=bool(mask_name(name))), _list(files))

    def encode(self, name: str, value: Any, field: Field, sample_rate: Any = None) -> Stored:
        if not isinstance(value, list):
            raise misfit(value, field)
        return Stored(field, _list(list(map(file_of, value))))

    def decode(self, data: Any, field: Field, **part: Any) -> Any:
        return [Image().decode(each, field) for each in self.files(data)]

    def has_pictures(self, field: Field) -> bool:
        return True

    def files(self, data: bytes) -> list[bytes]:
        return msgspec.msgpack.decode(data, type=list[bytes])

    def of_files(self, values: list[Any]) -> Any:
        return values


def _list(files: list[Any]) -> bytes:
    for number, data in enumerate(files):
        try:
            media.measure("image", data if isinstance(data, bytes) else b"?")
        except ValueError:
            raise ValueError(
                f"it looks like a list of images, but entry {number} is not one"
            ) from None
    return msgspec.msgpack.encode(list(map(bytes, files)))
