"""A CSV collection: a row per recording, with `wav_filename` and perhaps `transcript`."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from shardpipe.errors import DataError, StorageError, UsageError
from shardpipe.sources.deepspeech.clip import Clip, read_form
from shardpipe.sources.files import decode_text
from shardpipe.storage import Location, is_url, locate

MAX_CSV_BYTES = 2 << 30  # some ten million rows

_FILE, _TEXT = "wav_filename", "transcript"
_LINES_TO_HEADER = 20
_LONGEST_HEADER = 1 << 16


class Row(NamedTuple):
    """A recording that a CSV names."""

    place: str
    key: str
    text: str | None
    file: Location


def read_rows(file: Location, size: int) -> Iterator[Row | DataError]:
    """Yield the rows that are not blank."""
    if size > MAX_CSV_BYTES:
        raise DataError(f"{file} is larger than a CSV's limit of 2 GiB. Split it.")
    remedy = "Give an SDB, or a CSV saved as UTF-8."
    lines = io.StringIO(decode_text(file.read(), file, remedy), newline="")
    above, separator, cells = _find_header(file, lines)
    names = list(map(_column, cells))
    if twice := [name for name in (_FILE, _TEXT) if names.count(name) > 1]:
        raise DataError(f"{file}, line {above}: two columns are called {twice[0]}. Remove one.")
    columns = [names.index(name) for name in (_FILE, _TEXT) if name in names]
    width = max(number for number, name in enumerate(names) if name) + 1
    spaced = any(cell.startswith(" ") for cell in cells)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    folder, label, line = file.parent, str(file), above + 1
    try:
        for row in reader:
            place, line = f"{label}, line {line}", above + reader.line_num + 1
            if not "".join(row).strip():
                continue
            if len(row) <= max(columns) or "".join(row[width:]).strip():
                yield DataError(
                    f"{place}: the header has {width} cells, but this row has {len(row)}. Fill in "
                    f"what is missing, or put quotes around text that holds {separator!r}."
                )
                continue
            name, *text = (row[column] for column in columns)
            try:
                key, sound = _resolve(folder, name.strip())
                yield Row(place, key, text[0] if text else None, sound)
            except ValueError as error:
                yield DataError(f"{place}: {_FILE} {error}. Give a path or URL, or remove the row.")
    except csv.Error as error:
        raise DataError(
            f"{label}, line {line}: this is not valid CSV ({error}). Put quotes around text that "
            'holds a quote, and double that one: "say ""hi""".'
        ) from None


def survey(rows: list[Row | DataError]) -> list[Clip | DataError]:
    """Read the headers of the rows' recordings."""
    return [_survey(row) if isinstance(row, Row) else row for row in rows]


def _survey(row: Row) -> Clip | DataError:
    try:
        status = row.file.stat()
        if status is None:
            return DataError(
                f"{row.place}: there is no file {row.file}. Restore it, or correct the row: a "
                "relative path starts at the CSV's folder."
            )
        if not status.size:  # so does a pipe or a device, which must not be opened
            raise ValueError("is empty")
        with row.file.open() as stream:
            form = read_form(stream, status.size)
    except ValueError as error:
        return DataError(
            f"{row.place}: cannot use {row.file}: {error}. Replace it, or remove the row."
        )
    except StorageError as error:
        if row.file.path is None:
            raise  # a failing network is not this sample's fault
        return DataError(f"{row.place}: {error}")
    return Clip(*row, status.version, None, status.size, form)


def _column(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _find_header(file: Location, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Pass over what spreadsheets put above the header; return its line, separator and cells."""
    first = ""
    for number, line in enumerate(itertools.islice(lines, _LINES_TO_HEADER), 1):
        first = first or line.strip()
        for separator in ",;\t|":
            cells = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=separator), [])
            if _FILE in (_column(cell.strip().strip('"')) for cell in cells):
                return number, separator, [cell.replace('"', "") for cell in cells]
    found = f"starts with {first[:60].partition('://')[0]!r}" if first else "is empty"
    raise DataError(
        f"{file} has no column {_FILE}: it {found}. Give an SDB, or a CSV with a header like "
        f"{_FILE},wav_filesize,{_TEXT}."
    )


def _resolve(folder: Location, name: str) -> tuple[str, Location]:
    """Return a recording's key and file, or raise ValueError with what is wrong with its name."""
    if not name or "\0" in name:
        raise ValueError("holds a NUL byte" if name else "is empty")
    if name.removeprefix("file://").startswith("pipe:"):
        raise ValueError("is a pipe: command, and those are never run")
    if is_url(name):
        try:
            file = locate(name)
        except (UsageError, RuntimeError):
            raise ValueError("is no usable URL") from None
        return str(file), file
    name = name.replace("\\", "/")
    if name.startswith("/"):
        return name, locate(name)
    if folder.path:  # where `..` leads after a link is for the file system to say
        return name, folder / name
    for part in name.split("/"):
        if part == "..":
            if folder.parent == folder:
                raise ValueError(f"leads above {folder}")
            folder = folder.parent
        elif part not in ("", "."):
            folder /= part
    return name, folder
