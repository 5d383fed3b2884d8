"""The options that all conversions share."""

import re
from dataclasses import dataclass, field

from shardpipe.errors import UsageError
from shardpipe.writing.engines import LocalWorkers
from shardpipe.writing.source import Workers

DEFAULT_SHARD_BYTES = 256_000_000


@dataclass(frozen=True)
class Settings:
    """How a source is converted. Only the shard size affects the result."""

    shard_bytes: int = DEFAULT_SHARD_BYTES
    workers: Workers = field(default_factory=LocalWorkers)
    max_errors: int = 0
    overwrite: bool = False
    part: tuple[int, int] = (0, 1)  # this run writes the groups whose number is I modulo N


def start_workers(engine: str, count: int | None) -> Workers:
    """Return the workers of the engine with this name."""
    if engine == "local":
        return LocalWorkers(count)
    if engine != "ray":
        raise UsageError(f"engine is {engine!r}. Choose 'local' or 'ray'.")
    from shardpipe.writing.ray_engine import RayWorkers

    return RayWorkers(count)


def parse_part(given: object, option: str) -> tuple[int, int]:
    """Read "I/N" or a pair. None stands for the whole."""
    if given is None:
        return 0, 1
    text = "/".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(
            f"{option} {text!r} is not I/N with I from 0 to N - 1. Four parts are 0/4, 1/4, 2/4 and "
            "3/4."
        )
    return int(match[1]), int(match[2])
