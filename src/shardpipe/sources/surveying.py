"""Have the workers look at many small files, for a source that cannot be listed without that."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from shardpipe.errors import DataError
from shardpipe.tables.contract import sound
from shardpipe.writing.source import Workers

T = TypeVar("T")
R = TypeVar("R")

_PER_TASK = 250


def batches(things: Sequence[T]) -> Iterator[list[T]]:
    """Yield runs that are worth sending to a worker."""
    return (list(things[at : at + _PER_TASK]) for at in range(0, len(things), _PER_TASK))


def surveyed(workers: Workers, look: Callable[[T], R], things: Sequence[T]) -> list[R | DataError]:
    """Return what a function gives for each thing, or the `DataError` that it raises."""
    found = workers.map(functools.partial(look_at_each, look), batches(things))
    return list(itertools.chain.from_iterable(found))


def look_at_each(look: Callable[[T], R], things: Sequence[T | DataError]) -> list[R | DataError]:
    found: list[R | DataError] = []
    for thing in things:
        try:
            found.append(look(sound(thing)))
        except DataError as error:
            found.append(error)
    return found
