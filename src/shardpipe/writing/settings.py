"""The options that all conversions share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardpipe.errors import DataError, UsageError
from shardpipe.options import spelled
from shardpipe.writing.engines import LocalWorkers
from shardpipe.writing.source import Workers

DEFAULT_SHARD_BYTES = 256_000_000


class ErrorLimit(NamedTuple):
    """How many bad samples may be skipped, and what to tell the user at the next one."""

    most: int
    remedy: str

    def admit(self, error: DataError, earlier: int) -> str:
        """Return a bad sample's message, or raise if it is one too many after some earlier ones."""
        if earlier >= self.most:
            raise type(error)(f"{error} {self.remedy}") from error.__cause__
        return str(error)


@dataclass(frozen=True)
class Settings:
    """What the user chose for a conversion, whatever its source."""

    shard_bytes: int = DEFAULT_SHARD_BYTES
    workers: Workers = field(default_factory=LocalWorkers)
    max_errors: int = 0
    overwrite: bool = False
    part: tuple[int, int] = (0, 1)  # this run writes the groups whose number is I modulo N
    append: bool = False
    new_keys: bool = False  # in an append, leave out the keys that the dataset has or had
    quiet: bool = True
    columns: Sequence[str] = ()  # values of the samples to put in the index as well
    shuffle: int | None = None  # a seed
    max_side: int | None = None
    sample_rate: int | None = None

    @property
    def error_limit(self) -> ErrorLimit:
        """`max_errors`, in the form that workers are sent."""
        if most := self.max_errors:
            return ErrorLimit(
                most, f"That is one more bad sample than {spelled('max_errors', most)}."
            )
        return ErrorLimit(0, f"To skip bad samples, pass {spelled('max_errors', 'N')}.")


def start_workers(engine: str, count: int | None, *, apart: bool = False) -> Workers:
    if engine == "local":
        return LocalWorkers(count, apart=apart)
    if engine != "ray":
        raise UsageError(f"engine is {engine!r}. Choose 'local' or 'ray'.")
    from shardpipe.writing.ray_engine import RayWorkers

    return RayWorkers(count)


def parse_part(given: object) -> tuple[int, int]:
    """Read "I/N" or a pair. None stands for the whole."""
    if given is None:
        return 0, 1
    text = "/".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(
            f"{spelled('part')} {text!r} is not I/N with I from 0 to N - 1. Four parts are "
            "0/4, 1/4, 2/4 and 3/4."
        )
    return int(match[1]), int(match[2])
