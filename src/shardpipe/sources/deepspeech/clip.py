"""One recording of a collection: where its bytes are, and what they hold."""

from typing import BinaryIO, NamedTuple

from shardpipe.codecs.files import audio
from shardpipe.format.tar import MAX_MEMBER_BYTES
from shardpipe.storage import Location

_HEADER_BYTES = 4096


class Clip(NamedTuple):
    """A recording whose header has been read."""

    place: str  # for messages
    key: str
    text: str | None
    file: Location
    version: str  # of the file
    offset: int | None  # in an SDB; None where the recording is the whole file
    size: int
    form: audio.AudioForm
    bare_opus: bool = False


def read_form(stream: BinaryIO, size: int) -> audio.AudioForm:
    """Describe the recording in the next `size` bytes, reading no more than that takes."""
    if size > MAX_MEMBER_BYTES:
        raise ValueError("is larger than the limit of 2 GiB")
    start = stream.read(min(size, _HEADER_BYTES))
    form = audio.peek_form(start, size) or audio.read_form(start + stream.read(size - len(start)))
    if not form.header.frames:
        raise ValueError("holds no sound")
    return form
