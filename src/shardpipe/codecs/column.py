"""A value in the index, as a join or an update adds it."""

from typing import Any

from shardpipe.codecs.base import Codec, Stored
from shardpipe.codecs.field import Field
from shardpipe.codecs.plain import typed


class Column(Codec):
    """Its data is the cell's value."""

    name = "column"
    forms = ()
    in_index = True

    def encode(self, name: str, value: Any, field: Field, sample_rate: Any = None) -> Stored:
        raise ValueError("the field holds single values")

    def decode(self, data: Any, field: Field, **part: Any) -> Any:
        return typed(data, field)
