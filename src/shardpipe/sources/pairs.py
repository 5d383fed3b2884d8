"""A JSON array of `[name, start]` pairs, read a chunk at a time and kept as 8 bytes a pair.

`ijson` would take at least twice as long, and its memory grows with the square of the nesting.
"""

import contextlib
import io
import json
import re
import reprlib
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from operator import itemgetter
from typing import Annotated

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardpipe.errors import DataError
from shardpipe.storage import Location
from shardpipe.tables.compressed import unpacked

#: In place of a row: the name's sample is bad, or several samples have the name.
SKIPPED, AMBIGUOUS = -2, -3

_UNKNOWN = -1
_CHUNK = 1 << 20
_MAX_PAIR = 4 << 20  # characters
_TABLE_ROWS = 1 << 16
_Start = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
_PAIRS = msgspec.json.Decoder(list[tuple[str, _Start]])
_FORM = 'Write one JSON array of [name, start] pairs, such as [["a.wav", 0], ["b.wav", 17]].'


@dataclass
class Pairs:
    """The pairs that can be used, and what became of the others."""

    chunks: list[NDArray[np.int32]] = field(default_factory=list)  # each [2, n]: rows and starts
    errors: list[DataError] = field(default_factory=list)
    of_skipped: int = 0

    def tables(self) -> Iterator[pa.Table]:
        """Yield the items in tables of one size, so that the file's spacing changes no byte."""
        pairs = np.concatenate([np.empty((2, 0), np.int32), *self.chunks], axis=1)
        for at in range(0, pairs.shape[1], _TABLE_ROWS):
            rows, starts = pairs[:, at : at + _TABLE_ROWS].astype(np.int64)
            yield pa.table({"row": rows, "start": starts})


def read_pairs(
    file: Location, rows: Mapping[str, int], lengths: list[int], segment_size: int, max_errors: int
) -> Pairs:
    """Check each pair against the arrays. Reading ends at the first error beyond `max_errors`."""
    pairs, done = Pairs(), 0
    # The three extra entries are for the negative row markers. No start fits in them.
    last_starts = np.array([*lengths, 0, 0, 0], np.int64) - segment_size
    for listed, malformed in _chunks(file):
        names = map(rows.get, map(itemgetter(0), listed), repeat(_UNKNOWN))
        found = np.fromiter(names, np.int32, len(listed))
        starts = np.fromiter(map(itemgetter(1), listed), np.int32, len(listed))
        found[list(malformed)] = _UNKNOWN
        good, skipped = starts <= last_starts[found], found == SKIPPED
        pairs.of_skipped += int(skipped.sum())
        for place in np.flatnonzero(~good & ~skipped).tolist():
            cause = malformed.get(place) or _misfit(listed[place], rows, lengths, segment_size)
            pairs.errors.append(DataError(f"{file}, pair {done + place + 1:,}: {cause}"))
            if len(pairs.errors) > max_errors:
                return pairs
        if good.any():
            pairs.chunks.append(np.stack([found[good], starts[good]]))
        done += len(listed)
    return pairs


def _misfit(
    pair: tuple[str, int], rows: Mapping[str, int], lengths: list[int], segment_size: int
) -> str:
    name, start = pair
    row = rows.get(name, _UNKNOWN)
    if row == _UNKNOWN:
        for form in ("NFC", "NFD"):
            if unicodedata.normalize(form, name) in rows:
                return (
                    f"the array {name!r} has its accents in Unicode's {form}. Write them so here."
                )
        return f"no array is named {name[:200]!r}. Give the index that was made for these arrays."
    if row == AMBIGUOUS:
        return f"several arrays are named {name!r}. Give each a name of its own."
    return (
        f"a segment of {segment_size:,} frames from {start:,} passes the end of {name!r}, which has "
        f"{lengths[row]:,}. Give the --segment-size that the index was made for."
    )


def _chunks(file: Location) -> Iterator[tuple[list[tuple[str, int]], dict[int, str]]]:
    """Yield lists of pairs, each with the faults of its malformed entries by position."""
    done, text = 0, ""
    with unpacked(file) as raw, io.TextIOWrapper(raw, "utf-8-sig") as stream:
        while True:
            try:
                more = stream.read(_CHUNK)
            except UnicodeDecodeError:
                raise DataError(f"{file} is not UTF-8 text. {_FORM}") from None
            text += more
            if not more:
                yield _parse(file, text, done)
                return
            if (cut := _last_bracket(text)) > text.find("["):
                # A stand-in for the unfinished pair makes the text a whole document.
                listed, malformed = _parse(file, f'{text[:cut]}["",0]]', done)
                yield listed[:-1], malformed
                done, text = done + len(listed) - 1, f"[{text[cut:]}"
            if len(text) > _MAX_PAIR:
                raise DataError(f"{file}, pair {done + 1:,}: it does not end within 4 MiB. {_FORM}")


def _last_bracket(text: str) -> int:
    """Find the last `[` outside any string."""
    text = text.replace("\\\\", "__").replace('\\"', "__")
    cut = text.rfind("[")
    quotes = text.count('"', 0, cut)
    while cut >= 0 and quotes % 2:
        earlier = text.rfind("[", 0, text.rfind('"', 0, cut))
        quotes -= text.count('"', earlier, cut)
        cut = earlier
    return cut


def _parse(file: Location, text: str, done: int) -> tuple[list[tuple[str, int]], dict[int, str]]:
    with contextlib.suppress(msgspec.MsgspecError, RecursionError):
        return _PAIRS.decode(text), {}
    try:
        entries = json.loads(text)
    except json.JSONDecodeError as error:
        before = re.sub(r'"(?:[^"\\]|\\.)*"?', "", text[: error.pos])
        number = done + max(1, before.count("[") - 1)
        raise DataError(
            f"{file}, at pair {number:,}: it is cut short or is not JSON ({error.msg}). {_FORM}"
        ) from None
    except (RecursionError, ValueError):
        raise DataError(f"{file} is nested too deeply, or has an endless number. {_FORM}") from None
    if not isinstance(entries, list):
        raise DataError(f"{file} holds no JSON array. {_FORM}")
    listed, malformed = [], {}
    for place, entry in enumerate(entries):
        if isinstance(entry, list) and len(entry) == 5:
            raise DataError(
                f"{file}, pair {done + place + 1:,}: it has the five elements of the older form "
                f"[name, t1, t2, other_name, t3], which names no single segment. {_FORM}"
            )
        try:
            name, start = msgspec.convert(entry, tuple[str | int, _Start])
            listed.append((str(name), start))
        except ValueError:
            listed.append(("", 0))
            malformed[place] = (
                f"{reprlib.repr(entry)} is not [name, start] with a whole start from 0 to "
                "2**31 - 1. Correct the pair."
            )
    return listed, malformed
