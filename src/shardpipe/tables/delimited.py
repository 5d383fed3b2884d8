"""CSV and TSV files, as programs write them and as spreadsheets save them.

A byte-order mark, title lines above the header, blank rows, and semicolons as the separator do
not change the result. In a tab-separated file, quotes are part of the text unless the first lines
that have any show that they enclose cells. A cell may have 16 million characters.

A column is one of numbers only if all its cells are numbers or empty, and the empty ones are then
None. If semicolons separate the cells, `1,5` is a number.

Python's `csv` splits the cells. `pyarrow.csv` takes a stray quote for one that encloses the rest of
the file, and cannot say on which line a row begins.
"""

import csv
import io
import itertools
import pickle
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from shardpipe.codecs.files.media import KINDS
from shardpipe.errors import DataError
from shardpipe.storage import Location
from shardpipe.tables import compressed
from shardpipe.tables.contract import (
    CHUNK_BYTES,
    MAX_COLUMNS,
    Long,
    Row,
    TableFile,
    Types,
    common_type,
    plain_name,
    sound,
)
from shardpipe.tables.files import changed_meanwhile, decode_text
from shardpipe.tables.lines import read_lines

SUFFIXES = tuple(a + b for a in (".csv", ".tsv") for b in ("", *compressed.SUFFIXES))
MAX_CELL_CHARACTERS = 16 << 20

_SEPARATORS = "\t,;|"
_LINES_TO_HEADER = 20
_LONGEST_HEADER = 1 << 16
_BATCH_ROWS = 512
_MEDIA_CELL = re.compile(rf"\.({'|'.join(KINDS)})\"? *([{_SEPARATORS}\r\n]|$)", re.IGNORECASE)
_QUOTED = r'"(?:[^"]++|"")*+'
#: Tab-separated lines as written by a program that quotes cells. They may end within a cell.
_WELL_QUOTED = re.compile(rf'(?:(?:{_QUOTED}"|[^"\t\r\n]*+)(?:[\t\r\n]|\Z))*+(?:{_QUOTED})?')
#: Only what a program writes for a number is one, so `007`, `+1`, `1e5` and `nan` stay text.
_FORMS = {
    int: r"0|-?[1-9][0-9]{0,14}",
    Long: r"0|-?[1-9][0-9]{0,17}",
    float: r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+(?:[eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})?",
    bool: "(?i:true|false)",
}
_COLUMN_FORMS = {kind: re.compile(rf"(?: *+(?:{form})? *+\0)*+") for kind, form in _FORMS.items()}


class Parsed(NamedTuple):
    """Rows that were parsed already, since only a reader from the start can tell where one ends."""

    places: tuple[str, ...]
    data: bytes

    def records(self) -> Iterator[Row]:
        return zip(self.places, pickle.loads(self.data), strict=True)

    def record_count(self) -> int:
        return len(self.places)


class Delimited(TableFile):
    """A CSV or TSV file whose header has been found.

    Args:
        file: The file, plain or compressed.
        wanted: Names of which the header is likely to have one, in any letter case. A row may end
            after the last of those.
        spellings: Names that replace those of the header that differ only as `plain_name` allows.
        quotes: Whether quotes enclose cells. If None, only tab-separated files may do without.
        has_flags: Whether messages may offer `--quotes` and `--no-quotes`.
    """

    has_types = False

    def __init__(
        self,
        file: Location,
        wanted: Collection[str],
        spellings: Collection[str],
        quotes: bool | None,
        has_flags: bool = False,
    ) -> None:
        self.file, wanted = file, set(map(plain_name, wanted))
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
        head = list(itertools.islice(self._lines(), _LINES_TO_HEADER))
        self._header_line, self._separator, cells = _find_header(head, wanted)
        self._spaced = any(cell.startswith(" ") for cell in cells)
        given = [cell.replace('"', "").strip() for cell in cells]
        while given and not given[-1]:
            given.pop()
        spelled = {plain_name(name): name for name in spellings} | {n: n for n in spellings}
        self.names = [
            spelled.get(name) or spelled.get(plain_name(name), name) or f"column_{number}"
            for number, name in enumerate(given, 1)
        ]
        self.unnamed = {name for name, own in zip(self.names, given, strict=True) if not own}
        twice = [name for name, count in Counter(self.names).items() if count > 1]
        if twice or len(given) > MAX_COLUMNS:
            cause = f"two columns are called {twice[0]!r}" if twice else "it has too many columns"
            raise self._error(self._header_line, f"{cause}. Remove one.")
        needed = (number for number, name in enumerate(given, 1) if plain_name(name) in wanted)
        self._least = max(needed, default=len(given))
        self._in_doubt = False  # quotes were left in cells that they may have been meant to enclose
        self._long_rows: set[int] = set()  # the first line of each row that has several
        self._hints = has_flags and quotes is None
        if quotes is None:
            header = head[self._header_line - 1] if cells else ""
            quotes = self._separator != "\t" or header.startswith('"') or self._uses_quotes()
        self._quotes = quotes

    def survey(self, texts: Collection[str]) -> Types:
        types: Types = {name: {str} if name in texts else set() for name in self.names}
        undecided = {place: found for place, found in enumerate(types.values()) if not found}
        marks: dict[int, set[str]] = {place: set() for place in undecided}
        rows = (row for _, row in self._cells() if type(row) is list)
        while undecided and (some := list(itertools.islice(rows, _BATCH_ROWS))):
            for place, found in list(undecided.items()):
                text = "\0".join({row[place] for row in some}) + "\0"
                marks[place].update(mark for mark in ".," if mark in text)
                text = self._pointed(text)
                if text.strip(" \0"):
                    found.add(next((k for k, f in _COLUMN_FORMS.items() if f.fullmatch(text)), str))
                if str in found:
                    del undecided[place]
        if any("," in marks[place] for place in undecided):  # so a point is no decimal point
            for place in (place for place in undecided if "." in marks[place]):
                undecided[place].add(str)
        return {name: found for name, found in types.items() if found or name not in self.unnamed}

    def chunks(self, size: int, types: Types) -> Iterator[Parsed]:
        rows = self.rows(types)
        for first in rows:
            some, filled = [first], len(repr(first[1]))
            while filled < size and (row := next(rows, None)):
                some.append(row)
                filled += len(repr(row[1]))
            places, values = zip(*some, strict=True)
            yield Parsed(places, pickle.dumps(values, 5))

    def rows(self, types: Types) -> Iterator[Row]:
        label, parsers = str(self.file), self._parsers(types).items()
        blank = self.unnamed - types.keys() if types else ()
        for line, cells in self._cells():
            place = f"{label}, line {line}"
            if isinstance(cells, DataError):
                yield place, cells
                continue
            row: dict[str, Any] = dict(zip(self.names, cells, strict=True))
            for name in blank:
                del row[name]
            try:
                for name, parse in parsers:
                    row[name] = parse(row[name]) if row[name].strip() else None
            except ValueError:
                raise changed_meanwhile(place) from None
            yield place, row

    def columns(self, types: Types) -> Iterator[pa.Table]:
        """An empty cell is a CSV's way to give no value, in a column of text too."""
        rows, parsers = (sound(row) for _, row in self._cells()), self._parsers(types)
        while some := list(itertools.islice(rows, 16 * _BATCH_ROWS)):
            found = {}
            for place, name in enumerate(self.names):
                if parse := parsers.get(name):
                    try:
                        found[name] = [parse(r[place]) if r[place].strip() else None for r in some]
                    except ValueError:
                        raise changed_meanwhile(str(self.file)) from None
                elif name in types:
                    found[name] = [row[place] or None for row in some]
            yield pa.table(found)

    def notes(self) -> Counter[str]:
        first = min(self._long_rows, default=0)
        long = f"rows of several lines in {self.file.name}, the first at line {first}"
        kept = "tables whose quotes were kept as text" + ("; see --quotes" if self._hints else "")
        return +Counter({long: len(self._long_rows), kept: int(self._in_doubt)})

    def _parsers(self, types: Types) -> dict[str, Callable[[str], Any]]:
        """Return a function for each column that is not one of text."""
        known: dict[type | None, Callable[[str], Any]] = {
            int: int,
            float: lambda cell: float(self._pointed(cell)),
            bool: lambda cell: cell.strip().lower() == "true",
        }
        return {n: p for n in self.names if (p := known.get(common_type(types.get(n, set()))))}

    def _pointed(self, text: str) -> str:
        """Where semicolons separate the cells, a comma may be the decimal point."""
        return text.replace(",", ".") if self._separator == ";" else text

    def _cells(self) -> Iterator[tuple[int, list[str] | DataError]]:
        """Yield the line and cells of each row that is not blank."""
        width, separator, above = len(self.names), self._separator, self._header_line
        lines = itertools.islice(self._lines(), above, None)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=self._spaced, strict=True)
        split = (each.rstrip("\r\n").split(separator) for each in lines)
        last = above
        try:
            for row in reader if self._quotes else split:
                line, last = last + 1, above + reader.line_num if self._quotes else last + 1
                if not (row and row[0].strip()) and not "".join(row).strip():
                    continue
                if last > line:
                    self._long_rows.add(line)
                if last > line and _swallows(row, separator, width):
                    cause = (
                        f"a quote opens here and closes on line {last}, which would make these rows "
                        "one. Double the quotes that belong to the text, and put quotes around it."
                    )
                    yield line, self._error(line, cause)
                elif len(row) == width:
                    yield line, row
                elif len(row) >= self._least and not "".join(row[width:]).strip():
                    yield line, (row + [""] * width)[:width]
                else:
                    hint = ", and pass --quotes" if self._hints and not self._quotes else ""
                    cause = (
                        f"the header has {width} cells, but this row has {len(row)}. Fill in what is "
                        f"missing, or put quotes around text that holds {separator!r}{hint}."
                    )
                    yield line, self._error(line, cause)
        except csv.Error as error:
            hint = " If quotes are just text here, pass --no-quotes." if self._hints else ""
            raise self._error(
                last + 1,
                f"this is not valid CSV ({error}). Put quotes around text that holds a quote, and "
                'double that one: "say ""hi""".' + hint,
            ) from None

    def _error(self, line: int, cause: str) -> DataError:
        return DataError(f"{self.file}, line {line}: {cause}")

    def _texts(self) -> Iterator[str]:
        for chunk in read_lines(self.file, CHUNK_BYTES):
            yield decode_text(chunk.data, self.file, chunk.first)

    def _lines(self) -> Iterator[str]:
        return itertools.chain.from_iterable(
            io.StringIO(text, newline="") for text in self._texts()
        )

    def _uses_quotes(self) -> bool:
        """Tell from the first lines that have a quote whether quotes enclose cells.

        In Common Voice they do not: a sentence may open with a quote that never closes.
        """
        text = next((each for each in self._texts() if '"' in each), "")
        if not text or not _WELL_QUOTED.fullmatch(text):
            return False
        cells = re.findall(f'({_QUOTED})"', text)
        if not cells or _swallows(cells, "\t", len(self.names)):
            return False
        # Only a cell that needed its quotes shows that they are not part of the text.
        self._in_doubt = not any(re.search('["\t\r\n]', cell[1:]) for cell in cells)
        return not self._in_doubt


def _swallows(cells: list[str], separator: str, width: int) -> bool:
    """Tell whether a cell of several lines holds what looks like further rows."""
    wide = (cell for cell in cells if cell.count(separator) >= width - 1)
    return any(re.search("[\r\n]", cell) and _MEDIA_CELL.search(cell) for cell in wide)


def _find_header(head: list[str], wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """Pass over what spreadsheets put above the header; return its line, separator and cells.

    It is the widest line with a wanted name, or else the widest, above the first row of data: one
    that names media, or that is as wide as a header with a wanted name.
    """
    best, found = (False, 0), (0, ",", list[str]())
    for number, line in enumerate(head, 1):
        line = line[:_LONGEST_HEADER].rstrip("\r\n")
        split = {each: next(csv.reader([line], delimiter=each), []) for each in _SEPARATORS}
        if best[0] and len(split[found[1]]) == best[1] > 1:
            break
        has_media = _MEDIA_CELL.search(line)
        for separator, cells in split.items():
            names = [name for cell in cells if (name := plain_name(cell.strip().strip('"')))]
            score = any(name in wanted for name in names), len(names)
            if score > best and not has_media:
                best, found = score, (number, separator if len(cells) > 1 else ",", cells)
        if has_media and (best[0] or sum(map(line.count, _SEPARATORS)) >= best[1] - 1 > 0):
            break
    return found
