"""Describe a user's items and functions so that equal ones match in every process and run."""

import functools
import io
import pickle
import site
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

_CONSTANTS = str | bytes | int | float | complex | PurePath | range | None
_MAX_DEPTH = 32
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), "<frozen")


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        # The order of a set of strings differs from process to process.
        return sorted(map(pickled, value)) if isinstance(value, set | frozenset) else None


def pickled(item: object) -> bytes:
    """Return bytes that stand for an item. They are not for unpickling."""
    file = io.BytesIO()
    _Pickler(file, 5).dump(item)
    return file.getvalue()


def code_of(function: object) -> str:
    """Describe a function: its code, its arguments, and the constants and helpers that it names.

    Lists, dicts and other objects in globals or closures are left out, as they are often caches or
    logs. So are libraries, comments and line numbers.
    """
    return " ".join(_describe(function, set(), 0, given=True))


def _describe(value: Any, seen: set[int], depth: int, *, given: bool) -> Iterator[str]:
    def each(values: Any, given: bool = given) -> Iterator[str]:
        for inner in values:
            yield from _describe(inner, seen, depth + 1, given=given)

    if isinstance(value, _CONSTANTS):
        yield repr(value)
    elif isinstance(value, frozenset) or (given and isinstance(value, set)):
        yield from sorted(" ".join(each([inner])) for inner in value)
    elif depth > _MAX_DEPTH:
        return
    elif isinstance(value, tuple):
        yield from each(value)
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, types.CodeType):
            yield from each([value.co_code, value.co_names, value.co_consts])
        elif isinstance(value, types.ModuleType):
            yield value.__name__
        elif isinstance(value, types.FunctionType):
            yield value.__qualname__
            if not depth or not value.__code__.co_filename.startswith(_LIBRARIES):
                yield from each([value.__code__, value.__defaults__, value.__kwdefaults__], True)
                yield from each(_named(value), False)
        elif isinstance(value, types.MethodType):
            yield from each([value.__func__, value.__self__])
        elif isinstance(value, functools.partial):
            yield from each([value.func, value.args, value.keywords], True)
        elif given and isinstance(value, list | Mapping):
            yield from each(value if isinstance(value, list) else _flat(value))
        else:
            yield type(value).__qualname__
            if callable(value) or given:
                classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
                methods = (m for c in classes for m in vars(c).values())
                yield from each(m for m in methods if isinstance(m, types.FunctionType))
                yield from each([getattr(value, "__wrapped__", None)])
            if given and not isinstance(value, type):
                public = {n: v for n, v in getattr(value, "__dict__", {}).items() if n[:1] != "_"}
                yield from each(_flat(public))


def _flat(mapping: Mapping[Any, Any]) -> Iterator[Any]:
    return (part for pair in mapping.items() for part in pair)


def _named(function: types.FunctionType) -> Iterator[Any]:
    """Yield the values of a function's closure, and of the globals that its code names."""
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # not yet assigned
            yield cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        yield from (function.__globals__[n] for n in code.co_names if n in function.__globals__)
