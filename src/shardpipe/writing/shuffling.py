"""`--shuffle`: store any source's samples in a random order.

They wait in a scratch file: as references where a piece is one sample, and otherwise as records.
"""

import dataclasses
import itertools
import os
import pickle
from array import array
from collections import Counter
from collections.abc import Iterator

from shardpipe.errors import DataError, UsageError
from shardpipe.format.dense import Bundle
from shardpipe.format.record import Record
from shardpipe.plan.draws import derive, permutations
from shardpipe.writing.ahead import read_ahead
from shardpipe.writing.scratch import append, scratch_file
from shardpipe.writing.settings import Settings
from shardpipe.writing.source import Note, Piece, Source, encoded_piece, read_piece

_PIECES_AT_ONCE = 1 << 14


def shuffled(source: Source, seed: int, settings: Settings) -> Source:
    """Return a source with the same samples in an order that depends on the seed alone."""
    if source.items:
        raise UsageError("Segments refer to their arrays by position. Leave out --shuffle.")
    notes = source.notes.copy()
    pieces = source.pieces if source.single else _records(source, settings, notes)
    permuted = _permuted(source.name, iter(pieces), seed)
    return dataclasses.replace(
        source,
        pieces=list(permuted) if isinstance(pieces, list) else permuted,
        sizes=source.sizes if source.single else "exact",
        computes=source.computes and source.single,
        opaque=source.opaque and source.single,
        total_size=source.total_size if source.single else None,
        options=source.options | {"shuffle": seed},
        notes=notes,
    )


def _permuted(
    name: str, pieces: Iterator[Piece | DataError], seed: int
) -> Iterator[Piece | DataError]:
    ends = array("q", [0])
    with scratch_file() as (scratch, _):
        for piece in pieces:
            if isinstance(piece, DataError):
                yield piece
                continue
            append(scratch, data := pickle.dumps(piece), name)
            ends.append(ends[-1] + len(data))
        for at in permutations(derive(3, seed), len(ends) - 1)[0] if len(ends) > 1 else []:
            yield pickle.loads(os.pread(scratch.fileno(), ends[at + 1] - ends[at], ends[at]))


def _records(
    source: Source, settings: Settings, notes: Counter[str]
) -> Iterator[Piece | DataError]:
    pieces = iter(source.pieces)
    while some := list(_some(pieces, settings)):
        yield from (each for each in some if isinstance(each, DataError))
        payloads = [p.payload for p in some if isinstance(p, Piece)]
        for reading in read_ahead(source, settings, payloads):
            for found in read_piece(source.read, reading.payload):
                if isinstance(found, Bundle):
                    yield from map(encoded_piece, found.documents())
                elif isinstance(found, Record):
                    yield encoded_piece(found)
                elif isinstance(found, Note):
                    notes[found.what] += found.times
                elif isinstance(found, DataError):
                    yield found


def _some(pieces: Iterator[Piece | DataError], settings: Settings) -> Iterator[Piece | DataError]:
    """Yield as many pieces as are worth starting the workers for, and as fit in memory."""
    filled = 0
    for piece in itertools.islice(pieces, _PIECES_AT_ONCE):
        yield piece
        filled += piece.size if isinstance(piece, Piece) else 0
        if filled >= 2 * settings.shard_bytes:
            return
