"""Settle what each column of a table is for, and turn its rows into entries."""

import contextlib
import itertools
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardpipe.errors import DataError
from shardpipe.format import media
from shardpipe.format.encode import BOOKKEEPING
from shardpipe.sources.classes import Classes
from shardpipe.sources.files import resolve
from shardpipe.sources.media.cuts import Cut
from shardpipe.sources.media.entries import Entry, File, Origin
from shardpipe.sources.tables.delimited import plain_name
from shardpipe.sources.tables.table import Table
from shardpipe.storage import Location

_NEMO = "audio_filepath"
_OWN_MEDIA = ("file_name", _NEMO)  # by a layout's rule, whatever other columns name
_TEXTS = ("text", "sentence", "transcript", "transcription")
_USUAL = {*_OWN_MEDIA, *_TEXTS, "path", "file", "filename", "audio", "image", "wav_filename"}
_ROWS_LOOKED_AT = 32


class Named(NamedTuple):
    """The columns that options name."""

    audio: str | None = None
    image: str | None = None
    text: str | None = None
    key: str | None = None
    offset: str | None = None
    duration: str | None = None
    label: str | None = None

    def likely(self) -> set[str]:
        """Return the plain names by which to know a header."""
        return _USUAL | {plain_name(name) for name in self if name}


@dataclass
class Roles:
    """What a table's columns are for."""

    media: dict[media.Kind, str]
    embedded: bool
    named: Named
    channel: int | None
    classes: Classes | None
    own_classes: list[str] | None  # what the table's labels stand for
    fields: dict[str, str]  # the other columns, by the field that each becomes
    indexed: list[str]

    def entry(self, place: str, row: Mapping[str, Any], root: Location) -> Entry | DataError:
        """Make sense of one row. Relative paths start at `root`."""
        named = self.named
        try:
            found = {kind: _origin(name, row.get(name), root) for kind, name in self.media.items()}
            start, duration = _seconds(row, named.offset), _seconds(row, named.duration)
            values = {field: _value(row.get(name)) for field, name in self.fields.items()}
            if named.text:
                values["text"] = _text(row, named.text)
            if named.label and self.classes:
                values["label"] = self._label(self.classes, row.get(named.label))
            key = _text(row, named.key) if named.key else next(iter(found.values()))[0]
        except ValueError as error:
            return DataError(f"{place}: {error}. Correct or remove the row.")
        if not key:
            file, _, number = place.rpartition(" ")
            key = f"{posixpath.basename(file.rpartition(',')[0]).partition('.')[0]}-{number}"
        elif start is not None and not named.key:
            key += f"@{start:.10g}"
        whole = start is duration is self.channel is None
        cut = None if whole else Cut(start, duration, channel=self.channel)
        return Entry(place, key, {kind: each for kind, (_, each) in found.items()}, cut, values)

    def _label(self, classes: Classes, value: Any) -> int:
        if type(value) is int and self.own_classes:
            if value == -1:  # how Hugging Face marks the samples of a test set
                return value
            value = self.own_classes[value] if 0 <= value < len(self.own_classes) else value
        elif (
            type(value) is int
            and 0 <= value < len(classes.names)
            and not classes.names[0].isdigit()
        ):
            return value
        return classes.label(str(value))


def find_media(table: Table, named: Named) -> tuple[dict[media.Kind, str], list[dict[str, Any]]]:
    """Return the columns with the media, and the first rows."""
    found = [row for _, row in itertools.islice(table.rows({}), _ROWS_LOOKED_AT)]
    rows = [row for row in found if isinstance(row, dict)]
    if not rows:
        raise next(iter(found), DataError(f"{table.file} has no rows. Check the source."))  # type: ignore[misc]
    names = list(dict.fromkeys(name for row in rows for name in row))
    given: dict[media.Kind, str | None] = {"audio": named.audio, "image": named.image}
    if any(given.values()):
        return {k: column(table, names, f"--{k}", n) for k, n in given.items() if n}, rows
    kinds = {name: kind for name in names if (kind := _kind(name, (r.get(name) for r in rows)))}
    embedded = [name for name in kinds if any(embedded_bytes(row.get(name)) for row in rows)]
    best = embedded or [name for name in kinds if plain_name(name) in _OWN_MEDIA] or list(kinds)
    if len(best) > 1:
        raise DataError(
            f"{table.file}: both {best[0]!r} and {best[1]!r} could be the column with the media. "
            f"Choose one, as in --{kinds[best[0]]} {best[0]}."
        )
    if not best:
        raise DataError(
            f"{table.file} has no column that names or holds audio or images, only {_listed(names)}. "
            "Name one with --audio or --image, and check that the table has a header."
        )
    return {kinds[best[0]]: best[0]}, rows


def settle(
    table: Table,
    names: Sequence[str],
    named: Named,
    found: Mapping[media.Kind, str],
    embedded: bool,
) -> Named:
    """Return the columns as the table spells them, with those that need no option."""
    plain = {plain_name(name): name for name in reversed(names)}
    usual = {"key": plain.get("__key__") or plain.get("key"), "label": plain.get("label")}
    if "audio" in found:
        usual["text"] = next((plain[name] for name in _TEXTS if name in plain), None)
        # Elsewhere these describe a clip that was cut already, in any unit.
        if not embedded and (
            "offset" in plain or named.offset or plain_name(found["audio"]) == _NEMO
        ):
            usual |= {"offset": plain.get("offset"), "duration": plain.get("duration")}
    elif named.offset or named.duration:
        raise DataError(f"{table.file} lists images, which cannot be cut. Check the options.")
    else:
        usual["text"] = plain.get("text")
    given = {role: column(table, names, f"--{role}", n) for role, n in named._asdict().items() if n}
    taken = {*given.values(), *found.values()}
    return Named(**{role: name for role, name in usual.items() if name not in taken} | given)


def other_fields(
    names: Iterable[str], taken: set[str | None], reserved: set[str]
) -> dict[str, str]:
    """Name the fields of the columns that are not taken. A reserved name gets a prefix."""
    reserved = {*reserved, *BOOKKEEPING, "key", ""}
    return {f"original_{n}" if n in reserved else n: n for n in names if n not in taken}


def column(table: Table, names: Sequence[str], option: str, given: str) -> str:
    """Return the column that an option names, in any letter case."""
    alike = [name for name in names if plain_name(name) == plain_name(given)]
    if given not in names and len(alike) != 1:
        raise DataError(
            f"{table.file} has no column {given!r}. For {option}, choose from {_listed(names)}."
        )
    return given if given in names else alike[0]


def embedded_bytes(value: Any) -> bytes | None:
    """Return the file that a cell holds, plain or as Hugging Face's `{bytes, path}`."""
    data = value.get("bytes") if isinstance(value, dict) else value
    return data if isinstance(data, bytes) else None


def path_of(value: Any) -> str:
    """Return the file that a cell names, if any."""
    path = value.get("path") if isinstance(value, dict) else value
    return path.strip() if isinstance(path, str) else ""


def _kind(name: str, values: Iterable[Any]) -> media.Kind | None:
    for value in values:
        if (data := embedded_bytes(value)) and (found := _sniffed(data)):
            return found.kind
        if kind := media.KINDS.get(posixpath.splitext(path_of(value))[1][1:].lower()):
            return kind
    return "audio" if plain_name(name) == _NEMO else None


def _sniffed(data: bytes) -> media.Media | None:
    with contextlib.suppress(ValueError):
        return media.measure("image", data)
    with contextlib.suppress(ValueError):
        return media.measure("audio", data)
    return None


def _origin(name: str, value: Any, root: Location) -> tuple[str, Origin]:
    """Return a cell's path without its extension, and its media."""
    path, data = path_of(value), embedded_bytes(value)
    try:
        path, origin = (path, data) if data is not None else _file(root, path)
    except ValueError as error:
        raise ValueError(f"{name!r} {error}") from None
    stem, suffix = posixpath.splitext(path)
    return stem if suffix[1:].lower() in media.KINDS else path, origin


def _file(root: Location, path: str) -> tuple[str, Origin]:
    path, location = resolve(root, path)
    return path, File(location)


def _seconds(row: Mapping[str, Any], name: str | None) -> float | None:
    value = row.get(name) if name else None
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(str(value).replace(",", "."))) < float("inf"):
            return seconds
    raise ValueError(f"{name!r} is {value!r:.40}, which is no number of seconds from 0 on")


def _text(row: Mapping[str, Any], name: str) -> str:
    value = row.get(name)
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"{name!r} is a {type(value).__name__}, not text")
    return "" if value is None else str(value)


def _value(value: Any) -> Any:
    """Return a cell as the value of a field."""
    if type(value) is dict and (data := embedded_bytes(value)):
        return _sniffed(data) or data
    if type(value) is list and value and all(map(embedded_bytes, value)):
        return list(map(embedded_bytes, value))
    return value.tolist() if type(value) is np.ndarray else value


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:30])
