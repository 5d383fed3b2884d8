"""`--shuffle`: store any source's samples in a random order.

They wait in a scratch file: as references where an item is one sample, and otherwise as records.
"""

import dataclasses
import itertools
import os
import pickle
from array import array
from collections.abc import Iterator

from shardpipe.errors import DataError, UsageError
from shardpipe.format.dense import Bundle
from shardpipe.format.record import Record
from shardpipe.plan.draws import derive, permutations
from shardpipe.writing.ahead import read_ahead
from shardpipe.writing.scratch import append, scratch_file
from shardpipe.writing.settings import Settings
from shardpipe.writing.source import Item, Note, Source, Work, encoded_item, read_item

_ITEMS_AT_ONCE = 1 << 14


def shuffled(source: Source, seed: int, settings: Settings) -> Source:
    """Return a source with the same samples in an order that depends on the seed alone."""
    if source.facts.segments:
        raise UsageError("Segments refer to their arrays by position. Leave out --shuffle.")
    if not source.work.single:
        source = dataclasses.replace(
            source, items=_records(source, settings), work=Work(single=True)
        )
    permuted = _permuted(source.name, iter(source.items), seed)
    source.facts.options = source.facts.options | {"shuffle": seed}
    source.items = list(permuted) if isinstance(source.items, list) else permuted
    return source


def _permuted(
    name: str, items: Iterator[Item | DataError], seed: int
) -> Iterator[Item | DataError]:
    ends = array("q", [0])
    with scratch_file() as (scratch, _):
        for item in items:
            if isinstance(item, DataError):
                yield item
                continue
            append(scratch, data := pickle.dumps(item), name)
            ends.append(ends[-1] + len(data))
        for at in permutations(derive(3, seed), len(ends) - 1)[0] if len(ends) > 1 else []:
            yield pickle.loads(os.pread(scratch.fileno(), ends[at + 1] - ends[at], ends[at]))


def _records(source: Source, settings: Settings) -> Iterator[Item | DataError]:
    items = iter(source.items)
    while some := list(_some(items, settings)):
        yield from (each for each in some if isinstance(each, DataError))
        payloads = [p.payload for p in some if isinstance(p, Item)]
        for reading in read_ahead(source, settings, payloads):
            for found in read_item(source.read, reading.payload):
                if isinstance(found, Bundle):
                    yield from map(encoded_item, found.documents())
                elif isinstance(found, Record):
                    yield encoded_item(found)
                elif isinstance(found, Note):
                    source.notes[found.what] += found.times
                elif isinstance(found, DataError):
                    yield found


def _some(items: Iterator[Item | DataError], settings: Settings) -> Iterator[Item | DataError]:
    """Yield as many items as are worth starting the workers for, and as fit in memory."""
    filled = 0
    for item in itertools.islice(items, _ITEMS_AT_ONCE):
        yield item
        filled += item.size if isinstance(item, Item) else 0
        if filled >= 2 * settings.shard_bytes:
            return
