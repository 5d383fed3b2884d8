"""The description of a field, as a manifest holds it."""

import sys
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

_Place = Annotated[int, Meta(ge=0, lt=1 << 62)]
Layout = Literal["stack", "pad", "list"]
Pairs = tuple[tuple[_Place, _Place], ...]


class Field(Struct, frozen=True, omit_defaults=True):
    """How one field of a sample is stored, and how it is batched."""

    member: str  # the extension of the tar member that holds it
    codec: str
    layout: Layout = "stack"
    dtype: str | None = None  # as delivered
    stored: str | None = None  # as in the member, where that differs
    shape: tuple[int | None, ...] | None = None  # None marks an axis that varies
    pad: int | float = 0
    optional: bool = False  # read only when asked for
    partial: bool = False  # some samples lack it
    mixed: bool = False  # some members have a narrower type than `stored`
    dense: bool = False  # of `IDS` alone: many documents share each member
    upright: bool = False  # pictures are delivered as a viewer shows them, and not as stored
    adjusted: bool = False  # for some of them, that makes a difference
    swap: Pairs | None = None  # of keypoints: the left and right pairs

    def __post_init__(self) -> None:
        # Defaults are omitted by identity, so an unpickled "stack" would change the fingerprint.
        msgspec.structs.force_setattr(self, "layout", sys.intern(self.layout))
