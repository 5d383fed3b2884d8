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

import numpy as np
import xxhash

_CONSTANTS = str | bytes | int | float | complex | PurePath | range | None
_MAX_DEPTH = 32
_OWN = str(PurePath(__file__).parents[1])
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), "<frozen", _OWN)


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

    Of a dict or object in its globals or closure, only the entries and attributes that it names
    count, since the rest is often a cache or a log. Libraries, comments and line numbers do not.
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
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield xxhash.xxh3_64_hexdigest(value.tobytes())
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
            if not depth or not _is_library(value.__code__.co_filename):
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
                yield from each(_flat(getattr(value, "__dict__", {})))


def _flat(mapping: Mapping[Any, Any]) -> Iterator[Any]:
    return (part for pair in mapping.items() for part in pair)


def _named(function: types.FunctionType) -> Iterator[Any]:
    """Yield a function's closure and the globals that it names, and what it names within those."""
    codes, names = [function.__code__], dict[str, None]()
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        names |= dict.fromkeys([*code.co_names, *(c for c in code.co_consts if isinstance(c, str))])
    cells = [each.cell_contents for each in function.__closure__ or () if each != types.CellType()]
    values, opened = [*cells, function.__globals__], set()
    for value in values:
        yield value
        is_library = isinstance(value, types.ModuleType) and _is_library(
            vars(value).get("__file__")
        )
        if id(value) not in opened and not is_library:
            opened.add(id(value))
            within = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            values += [within[name] for name in names if name in within]


def _is_library(file: str | None) -> bool:
    return file is None or file.startswith(_LIBRARIES)
