"""Bytes that mean nothing to shardpipe."""

from typing import Any

from shardpipe.codecs.base import Codec, Stored, misfit
from shardpipe.codecs.field import Field, member_for


class Blob(Codec):
    """They come back as they are."""

    name = "bytes"
    forms = ("bytes", "raw", "pil")
    is_file = True

    def takes(self, name: str, value: Any) -> bool:
        return isinstance(value, bytes)

    def create(self, name: str, value: Any) -> Stored:
        return Stored(Field(member_for(name, "bin"), self.name, layout="list"), value)

    def encode(self, name: str, value: Any, field: Field, sample_rate: Any = None) -> Stored:
        if not isinstance(value, bytes):
            raise misfit(value, field)
        return Stored(field, value)

    def decode(self, data: Any, field: Field, **part: Any) -> Any:
        return data
