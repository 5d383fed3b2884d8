"""Any table file as rows of named values, with one type for each column in all files.

In a CSV, an empty cell of a column of numbers is None. If semicolons separate the cells, `1,5` is a
number. A key that some JSON lines lack is None there. A table may have 4,096 columns.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from shardpipe.errors import DataError
from shardpipe.storage import Location
from shardpipe.tables import arrow, compressed, lines
from shardpipe.tables.delimited import Delimited, plain_name
from shardpipe.tables.files import changed_meanwhile

JSON_SUFFIXES = (*lines.SUFFIXES, *lines.PACKED_SUFFIXES, ".json")
_TEXT_SUFFIXES = [a + b for a in (".csv", ".tsv") for b in ("", *compressed.SUFFIXES)]
SUFFIXES = (*_TEXT_SUFFIXES, *JSON_SUFFIXES, *arrow.SUFFIXES)
MAX_COLUMNS = 4096

Row = tuple[str, dict[str, Any] | DataError]  # with its place
Types = dict[str, set[type]]  # of the values that each column holds, other than None

_CHUNK_BYTES = 1 << 20


class _Long(int):
    """Stands for whole numbers with more digits than a float holds."""


_INTEGER, _LONG = r"0|-?[1-9][0-9]{0,14}", r"0|-?[1-9][0-9]{0,17}"
#: Only what a program writes for a number is one, so `007`, `+1`, `1e5` and `nan` stay text.
_FLOAT = r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+(?:[eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})?"
_FORMS = {int: _INTEGER, _Long: _LONG, float: _FLOAT, bool: "(?i:true|false)"}
_COLUMN_FORMS = {kind: re.compile(rf"(?: *+(?:{form})? *+\0)*+") for kind, form in _FORMS.items()}


class Table:
    """A JSON Lines file, and what the other formats have in common with one."""

    def __init__(self, file: Location) -> None:
        self.file = file

    def survey(self, texts: Collection[str]) -> Types:
        """Find the columns and their types. Those in `texts` are text, whatever they look like."""
        types: Types = defaultdict(set)
        for chunk in lines.read_lines(self.file, _CHUNK_BYTES):
            for row in {(*r, *map(type, r.values())): r for r in chunk.objects()}.values():
                for name, value in row.items():
                    types[name] |= {type(value)} - {type(None)}
            if len(types) > MAX_COLUMNS:
                raise DataError(
                    f"{self.file} has more than {MAX_COLUMNS:,} different keys, which is the limit. "
                    "Put keys that vary within an object of their own."
                )
        return types

    def rows(self, types: Types) -> Iterator[Row]:
        """Yield each row. A format without types of its own takes them from the survey's."""
        for chunk in lines.read_lines(self.file, _CHUNK_BYTES):
            yield from chunk.records()

    def class_names(self, column: str) -> list[str] | None:
        """Return what the numbers in a column stand for, if the file says so."""
        return None


class ArrowTable(Table):
    """A Parquet or Arrow file."""

    def __init__(self, file: Location) -> None:
        self.file, self._schema = file, arrow.read_schema(file)

    def survey(self, texts: Collection[str]) -> Types:
        return {each.name: _python_types(each.type) for each in self._schema}

    def rows(self, types: Types) -> Iterator[Row]:
        for first, batch in arrow.read_batches(self.file, rows=64):
            for start in range(0, batch.num_rows, 64):
                yield from arrow.records(str(self.file), first + start, batch.slice(start, 64))

    def class_names(self, column: str) -> list[str] | None:
        try:
            described = json.loads(self._schema.metadata[b"huggingface"])
            return list(map(str, described["info"]["features"][column]["names"]))
        except (TypeError, LookupError, ValueError):
            return None


class TextTable(Table):
    """A CSV or TSV file. A column is one of numbers only if all its cells are numbers or empty."""

    def __init__(self, file: Location, wanted: Collection[str], quotes: bool | None) -> None:
        self.file, self.cells = file, Delimited(file, wanted, quotes)
        given = self.cells.names
        self._names = [name or f"column_{number}" for number, name in enumerate(given, 1)]
        self._least = max(
            (n for n, name in enumerate(given, 1) if plain_name(name) in wanted), default=len(given)
        )
        if len(given) > MAX_COLUMNS or len(set(self._names)) < len(given):
            twice = next((n for n in self._names[:MAX_COLUMNS] if self._names.count(n) > 1), None)
            cause = f"two columns are called {twice!r}" if twice else "there are too many columns"
            raise DataError(f"{file}, line {self.cells.header_line}: {cause}. Remove one.")

    def survey(self, texts: Collection[str]) -> Types:
        types: Types = {name: {str} if name in texts else set() for name in self._names}
        undecided = {n: types[name] for n, name in enumerate(types) if not types[name]}
        marks: dict[int, set[str]] = {place: set() for place in undecided}
        for batch in self.cells.distinct(undecided, self._least) if undecided else ():
            for place, found in list(undecided.items()):
                text = "\0".join(batch[place]) + "\0"
                marks[place].update(mark for mark in ".," if mark in text)
                text = self._pointed(text)
                if text.strip(" \0"):
                    found.add(next((k for k, f in _COLUMN_FORMS.items() if f.fullmatch(text)), str))
                if str in found:
                    del undecided[place]
            if not undecided:
                break
        if any("," in marks[place] for place in undecided):  # so a point is no decimal point
            for place in (place for place in undecided if "." in marks[place]):
                undecided[place].add(str)
        empty = {
            name
            for name, given in zip(types, self.cells.names, strict=True)
            if not (given or types[name])
        }
        return {name: found for name, found in types.items() if name not in empty}

    def rows(self, types: Types) -> Iterator[Row]:
        parsers: dict[type | None, Callable[[str], Any]] = {
            int: int,
            float: lambda cell: float(self._pointed(cell)),
            bool: lambda cell: cell.strip().lower() == "true",
        }
        typed = [
            (n, p) for n in self._names if (p := parsers.get(common_type(types.get(n, set()))))
        ]
        label = str(self.file)
        for line, cells in self.cells.rows(self._least):
            place = f"{label}, line {line}"
            if isinstance(cells, DataError):
                yield place, cells
                continue
            row: dict[str, Any] = dict(zip(self._names, cells, strict=True))
            try:
                for name, parse in typed:
                    row[name] = parse(row[name]) if row[name].strip() else None
            except ValueError:
                raise changed_meanwhile(place) from None
            yield place, row

    def _pointed(self, text: str) -> str:
        """Where semicolons separate the cells, a comma may be the decimal point."""
        return text.replace(",", ".") if self.cells.separator == ";" else text


def open_table(file: Location, wanted: Collection[str], quotes: bool | None) -> Table:
    """Open a file by its name's ending. `wanted` and `quotes` are as for `Delimited`."""
    if file.stat() is None:
        raise DataError(
            f"{file} is not a file. Check the path: the source comes first, and OUT last."
        )
    name = file.name.lower()
    if name.endswith(arrow.SUFFIXES):
        return ArrowTable(file)
    return Table(file) if name.endswith(JSON_SUFFIXES) else TextTable(file, wanted, quotes)


def survey(tables: Sequence[Table], texts: Collection[str]) -> Types:
    """Find the columns of several tables, and the types that each has in any of them."""
    types: Types = {}
    for table in tables:
        for name, found in table.survey(texts).items():
            types[name] = types.get(name, set()) | found
    if all(isinstance(table, TextTable) for table in tables):
        return {name: found if common_type(found) else {str} for name, found in types.items()}
    return types


def common_type(types: set[type]) -> type | None:
    """Return the one scalar type that holds values of all these types, if there is one."""
    if types and types <= {int, _Long}:
        return int
    if types == {int, float}:
        return float
    return next((kind for kind in (str, int, float, bool) if types <= {kind}), None)


def _python_types(kind: pa.DataType) -> set[type]:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    tests: Mapping[type, Sequence[Callable[[Any], bool]]] = {
        int: [pa.types.is_integer],
        float: [pa.types.is_floating],
        bool: [pa.types.is_boolean],
        str: [
            pa.types.is_string,
            pa.types.is_large_string,
            pa.types.is_temporal,
            pa.types.is_decimal,
        ],
    }
    found = {python for python, each in tests.items() if any(test(kind) for test in each)}
    return found or (set() if pa.types.is_null(kind) else {object})
