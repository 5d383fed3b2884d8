"""A string in a member of its own."""

from typing import Any

from shardpipe.codecs.base import Codec, Stored, misfit
from shardpipe.codecs.field import Field

_FIELD = Field("txt", "text", layout="list")


class Text(Codec):
    """UTF-8."""

    name = "text"
    takes_json = True

    def takes(self, name: str, value: Any) -> bool:
        return name == "text" and isinstance(value, str)

    def create(self, name: str, value: Any) -> Stored:
        return Stored(_FIELD, value.encode())

    def encode(self, name: str, value: Any, field: Field, sample_rate: Any = None) -> Stored:
        if not isinstance(value, str):
            raise misfit(value, field)
        return Stored(field, value.encode())

    def decode(self, data: Any, field: Field, **part: Any) -> Any:
        return data.decode()

    def describe(self, field: Field) -> str:
        return "a string"
