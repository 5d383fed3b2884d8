"""Check the arguments of public functions and classes."""

import dataclasses
import numbers
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from shardpipe.errors import UsageError

Function = Callable[[Any], Any]

ON_COMMAND_LINE = ContextVar("on_command_line", default=False)
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def spelled(name: str, value: object = None) -> str:
    """Write an option as this call's user would: `--max-errors 3` or `max_errors=3`.

    A switch has the value True. Workers may not know the answer, so they are sent the text.
    """
    if not ON_COMMAND_LINE.get():
        return name if value is None else f"{name}={value}"
    flag = f"--{name.replace('_', '-')}"
    return flag if value is None or value is True else f"{flag} {value}"


def whole_number(name: str, value: Any, least: int, most: int = (1 << 62) - 1) -> int:
    """Return an argument that must be a whole number within limits."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise UsageError(f"{name} is {value!r}. Give a whole number.")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if int(value) < least else f"at most {most:,}"
        raise UsageError(f"{name} is {value}. Give a number that is {bound}.")
    return int(value)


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


@dataclasses.dataclass(frozen=True)
class Sized:
    """A transform whose whole-number options must be positive."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int:
                whole_number(field.name, getattr(self, field.name), 1)


def chance(value: Any) -> None:
    """Refuse a `p` that is no probability."""
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise UsageError(f"p is {value!r}. Give a chance from 0 to 1.")


def functions(name: str, given: Function | Sequence[Function] | None) -> list[Function]:
    """Return an argument that is a function, a list of them to run in order, or None."""
    listed = [] if given is None else list(given) if isinstance(given, Sequence) else [given]
    for each in listed:
        if isinstance(each, type) and each.__module__.startswith("shardpipe."):
            raise UsageError(f"{name} is the class {each.__name__}. Pass {each.__name__}(...).")
        if not callable(each):
            raise UsageError(f"{name} is {each!r}. Give a function.")
    return listed
