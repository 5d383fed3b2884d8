"""Cut packed rows without loading all document lengths, using the sum of each index piece."""

import itertools

import numpy as np

from shardpipe.format.dense import numbered
from shardpipe.format.parts import StoredTable
from shardpipe.plan.draws import Ints
from shardpipe.plan.packing import CutRows, Fragments
from shardpipe.reading.view import View

_INDEX_PIECES_AT_ONCE = 128


class CutIndex:
    """Gives what `CutRows` does, and reads only the lengths of the documents near each row."""

    def __init__(self, documents: View, length: int) -> None:
        self._documents, self._length = documents, length
        tables = [part.samples.index.table for part in documents.parts]
        found = [table.piece_lengths() for table in tables if isinstance(table, StoredTable)]
        counts, self._tokens = (np.concatenate(each) for each in zip(*found, strict=True))
        self._firsts = np.append(0, counts.cumsum())  # the first document of each index piece
        self._coarse = CutRows(self._tokens, length)  # as if each index piece were one document
        self.size, self.num_tokens = self._coarse.size, self._coarse.num_tokens

    @staticmethod
    def fits(documents: View) -> bool:
        """Tell whether these are all the documents of stored indexes."""
        stored = all(isinstance(part.samples.index.table, StoredTable) for part in documents.parts)
        return stored and documents.positions is None

    def fragments(self, rows: Ints) -> Fragments:
        coarse = self._coarse.fragments(rows)
        touched = np.cumsum(np.diff(coarse.documents, prepend=-1) != 0) // _INDEX_PIECES_AT_ONCE
        cuts = np.unique([0, *coarse.rows[np.flatnonzero(np.diff(touched))]]).tolist()
        some = (self._fragments(rows[a:b], a) for a, b in itertools.pairwise([*cuts, len(rows)]))
        return Fragments(*map(np.concatenate, zip(*some, strict=True)))

    def _fragments(self, rows: Ints, first_place: int) -> Fragments:
        coarse = self._coarse.fragments(rows)
        used = np.unique(coarse.documents)
        owners, within = numbered(self._firsts[used + 1] - self._firsts[used])
        documents = self._firsts[used][owners] + within
        lengths = self._documents.narrowed(documents).numbers("length").clip(0)
        leading = np.flatnonzero(np.diff(coarse.rows, prepend=-1))
        begins = self._tokens[used].cumsum() - self._tokens[used]
        low = begins[used.searchsorted(coarse.documents[leading])] + coarse.starts[leading]
        found = CutRows(lengths, self._length).between(low, low + self.num_tokens(rows))
        return found._replace(rows=found.rows + first_place, documents=documents[found.documents])
