"""Keep parts from joining if they ran a user's code under different conditions.

Nothing shows what such code depends on, so each part runs it on the first items, and the results
become part of every stamp.
"""

import dataclasses
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from shardpipe.codecs.files import npy
from shardpipe.format.record import Record
from shardpipe.writing.ahead import read_ahead
from shardpipe.writing.settings import Settings
from shardpipe.writing.source import Item, Source

_ENOUGH = 8  # in the items' sizes: so many calls of a `read`, or one run of stored samples


def probed(source: Source, settings: Settings) -> Source:
    """Return the source with stamps that depend on what its first items give here and now."""
    rest, head, payloads, size = iter(source.items), [], [], 0
    while size < _ENOUGH and (item := next(rest, None)):
        head.append(item)
        if isinstance(item, Item):
            payloads.append(item.payload)
            size += item.size

    def probe() -> str:
        readings = read_ahead(source, settings, payloads, settings.shard_bytes // _ENOUGH)
        return _digest(record for reading in readings for record in reading.records)

    if (found := probe()) != probe():
        found = ""  # Results that differ every time, as dithered audio does, show nothing.
    items = (
        each._replace(stamp=each.stamp + found) if isinstance(each, Item) else each
        for each in itertools.chain(head, rest)
    )
    return dataclasses.replace(source, items=items)


def _digest(records: Iterable[Record]) -> str:
    """Hash records. Floats count by their rough sum, since processors round them differently."""
    digest, sums = xxhash.xxh3_64(), defaultdict[str, float](float)

    def add(numbers: Any) -> None:
        sums[field.member] += float(np.nansum(np.abs(np.asarray(numbers, np.float64))))

    for record in records:
        for field in record.fields.values():
            data = record.members.get(field.member, b"")
            if data.startswith(b"{") and field.member == "json":
                data = repr(json.loads(data, parse_float=add)).encode()
            elif data and npy.holds_array(field) and "float" in str(field.dtype):
                add(npy.decode(data, field))
                data = str(len(data)).encode()
            digest.update(record.key.encode() + data)
    return digest.hexdigest() + " ".join(f"{sums[member]:.3g}" for member in sorted(sums))
