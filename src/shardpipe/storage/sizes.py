"""Byte counts as people type them."""

import re

from shardpipe.errors import UsageError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(value: int | float | str, name: str) -> int:
    """Read a positive number of bytes: 4096, "256MB" (decimal) or "1.5 GiB" (binary)."""
    size = value
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * (1024 if binary else 1000) ** power
    if isinstance(size, bool) or not isinstance(size, int | float) or not 1 <= size < 1 << 62:
        raise UsageError(f"{name} is {value!r}. Give a size such as 4096, 256MB or 2GiB.")
    return int(size)
