"""CSV and TSV files, as programs write them and as spreadsheets save them.

A byte-order mark, title lines above the header, blank rows, and semicolons as the separator do
not change the result. In a tab-separated file, quotes are part of the text unless the first lines
that have any show that they enclose cells. A cell may have 16 million characters.
"""

import codecs
import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import pyarrow as pa
import pyarrow.csv

from shardpipe.codecs.files.media import KINDS
from shardpipe.errors import DataError
from shardpipe.storage import Location
from shardpipe.tables.files import decode_text
from shardpipe.tables.lines import Lines, read_lines

MAX_CELL_CHARACTERS = 16 << 20

_SEPARATORS = "\t,;|"
_LINES_TO_HEADER = 20
_LONGEST_HEADER = 1 << 16
_CHUNK_BYTES = 1 << 20
_BATCH_ROWS = 512
_MEDIA_CELL = re.compile(rf"\.({'|'.join(KINDS)})\"? *([{_SEPARATORS}\r\n]|$)", re.IGNORECASE)
_QUOTED = r'"(?:[^"]++|"")*+'
#: Tab-separated lines as written by a program that quotes cells. They may end within a cell.
_WELL_QUOTED = re.compile(rf'(?:(?:{_QUOTED}"|[^"\t\r\n]*+)(?:[\t\r\n]|\Z))*+(?:{_QUOTED})?')


def plain_name(name: str) -> str:
    """Return a column's name as it is compared: `File Name` is `file_name`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


class Delimited:
    """A file whose header has been found.

    Args:
        file: The file, plain or compressed.
        wanted: Plain names, of which the header is likely to have one.
        quotes: Whether quotes enclose cells. If None, only tab-separated files may do without.
        remedy: What to say if the file is not UTF-8.
    """

    def __init__(
        self,
        file: Location,
        wanted: Collection[str],
        quotes: bool | None,
        remedy: str = "Save the file as UTF-8.",
    ) -> None:
        self.file, self._remedy = file, remedy
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
        head = list(itertools.islice(self._lines(), _LINES_TO_HEADER))
        self.start = next((line.strip() for line in head if line.strip()), "")
        self.header_line, self.separator, cells = _find_header(head, wanted)
        self._spaced = any(cell.startswith(" ") for cell in cells)
        self.names = [cell.replace('"', "").strip() for cell in cells]
        while self.names and not self.names[-1]:
            self.names.pop()
        #: Whether quotes were left in cells that they may have been meant to enclose.
        self.in_doubt = False
        self.long_rows: set[int] = set()  # the first line of each row that has several
        self._guessed = quotes is None
        if quotes is None:
            header = head[self.header_line - 1] if cells else ""
            quotes = self.separator != "\t" or header.startswith('"') or self._uses_quotes()
        self._quotes = quotes

    def rows(self, least: int) -> Iterator[tuple[int, list[str] | DataError]]:
        """Yield the line and cells of each row that is not blank. It needs `least` cells."""
        width, separator, above = len(self.names), self.separator, self.header_line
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
                    self.long_rows.add(line)
                if last > line and _swallows(row, separator, width):
                    yield (
                        line,
                        self._error(
                            line,
                            f"a quote opens here and closes on line {last}, which would make these rows "
                            "one. Double the quotes that belong to the text, and put quotes around it.",
                        ),
                    )
                elif len(row) == width:
                    yield line, row
                elif len(row) >= least and not "".join(row[width:]).strip():
                    yield line, (row + [""] * width)[:width]
                else:
                    hint = "" if self._quotes else ", and pass --quotes"
                    yield (
                        line,
                        self._error(
                            line,
                            f"the header has {width} cells, but this row has {len(row)}. Fill in what "
                            f"is missing, or put quotes around text that holds {separator!r}{hint}.",
                        ),
                    )
        except csv.Error as error:
            hint = " If quotes are just text here, pass --no-quotes." if self._guessed else ""
            raise self._error(
                last + 1,
                f"this is not valid CSV ({error}). Put quotes around text that holds a quote, and "
                'double that one: "say ""hi""".' + hint,
            ) from None

    def notes(self) -> Counter[str]:
        """Return a note on the rows read so far that a stray quote may have joined."""
        first = min(self.long_rows, default=0)
        what = f"rows of several lines in {self.file.name}, the first at line {first}"
        return +Counter({what: len(self.long_rows)})

    def distinct(self, places: Collection[int], least: int) -> Iterator[dict[int, Iterable[str]]]:
        """Yield the distinct cells of the columns at `places`, for each batch of rows.

        The caller may remove places between batches.
        """
        # Arrow is several times as fast, but takes only whole rows that are all alike.
        with contextlib.suppress(pa.ArrowException, LookupError):
            for chunk in read_lines(self.file, 4 * _CHUNK_BYTES):
                if self._spaced or (self._quotes and chunk.data.count(b'"') % 2):
                    break
                found = self._parsed_by_arrow(chunk, [f"f{place}" for place in places])
                yield {n: found[f"f{n}"].unique().to_pylist() for n in places}
            else:
                return
        rows = (row for _, row in self.rows(least) if type(row) is list)
        while some := list(itertools.islice(rows, _BATCH_ROWS)):
            yield {n: {row[n] for row in some} for n in places}

    def _parsed_by_arrow(self, chunk: Lines, names: list[str]) -> pa.Table:
        above = max(0, self.header_line + 1 - chunk.first)
        quote = self._quotes and '"'
        return pyarrow.csv.read_csv(
            pa.BufferReader(chunk.data),
            pyarrow.csv.ReadOptions(
                use_threads=False, skip_rows=above, autogenerate_column_names=True
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator, quote_char=quote, newlines_in_values=self._quotes
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), include_columns=names
            ),
        )

    def _error(self, line: int, cause: str) -> DataError:
        return DataError(f"{self.file}, line {line}: {cause}")

    def _text(self, chunk: Lines) -> str:
        return decode_text(chunk.data, self.file, self._remedy, chunk.first)

    def _lines(self) -> Iterator[str]:
        def split(chunk: Lines) -> Iterator[str]:
            if not chunk.data.isascii():
                self._text(chunk)  # names a line that is not UTF-8
            # Unlike a string, bytes are not split at form feeds and the like.
            return map(bytes.decode, chunk.data.removeprefix(codecs.BOM_UTF8).splitlines(True))

        return itertools.chain.from_iterable(map(split, read_lines(self.file, _CHUNK_BYTES)))

    def _uses_quotes(self) -> bool:
        """Tell from the first lines that have a quote whether quotes enclose cells.

        In Common Voice they do not: a sentence may open with a quote that never closes.
        """
        text = next(
            (self._text(c) for c in read_lines(self.file, _CHUNK_BYTES) if b'"' in c.data), ""
        )
        if not text or not _WELL_QUOTED.fullmatch(text):
            return False
        cells = re.findall(f'({_QUOTED})"', text)
        if not cells or _swallows(cells, "\t", len(self.names)):
            return False
        # Only a cell that needed its quotes shows that they are not part of the text.
        self.in_doubt = not any(re.search('["\t\r\n]', cell[1:]) for cell in cells)
        return not self.in_doubt


def _swallows(cells: list[str], separator: str, width: int) -> bool:
    """Tell whether a cell of several lines holds what looks like further rows."""
    wide = (cell for cell in cells if cell.count(separator) >= width - 1)
    return any(re.search("[\r\n]", cell) and _MEDIA_CELL.search(cell) for cell in wide)


def _find_header(head: list[str], wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """Pass over what spreadsheets put above the header; return its line, separator and cells.

    It is the widest line with a wanted name, or else the widest, above the first that names media.
    """
    best, found = (False, 0), (0, ",", list[str]())
    for number, line in enumerate(head, 1):
        has_media = _MEDIA_CELL.search(line[:_LONGEST_HEADER])
        for separator in _SEPARATORS:
            cells = next(
                csv.reader([line[:_LONGEST_HEADER].rstrip("\r\n")], delimiter=separator), []
            )
            names = [name for cell in cells if (name := plain_name(cell.strip().strip('"')))]
            score = any(name in wanted for name in names), len(names)
            if score > best and not has_media:
                best, found = score, (number, separator if len(cells) > 1 else ",", cells)
        if has_media and (best[0] or sum(map(line.count, _SEPARATORS)) >= best[1] - 1 > 0):
            break
    return found
