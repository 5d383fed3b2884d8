"""Load a pickle or a `torch.save` file without running code from it.

No name in the file reaches NumPy or torch, whose constructors can be made to treat bytes as
pointers. Each allowed name has a stand-in here, and tensors become NumPy arrays.

Arrays of NumPy 1 and 2 are read, and strings of Python 2 as UTF-8.

`torch.load(weights_only=True)` cannot take this module's place: it refuses protocols 4 and 5,
tensors in a plain pickle and NumPy's arrays, and it does not notice a changed byte.
"""

import codecs
import contextlib
import functools
import io
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.errors import DataError, ShardpipeError
from shardpipe.extras import require
from shardpipe.format.walk import compression
from shardpipe.storage import Location
from shardpipe.tables.compressed import unpacked
from shardpipe.writing.scratch import append, scratch_file

_ZIP = b"PK\x03\x04"
_ZLIB = (b"x\x01", b"x^", b"x\x9c", b"x\xda")
_OLD_ENCODING = "shardpipe_python2"
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of torch's format without zip
_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "BFloat16": "bfloat16",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
}


class _RefusedError(Exception):
    """The file needs more than the allow-list; the message says what."""


class _OldText(str):
    """A string of Python 2, decoded as Latin-1 because it may be the raw bytes of an array."""


def _old_codec(name: str) -> codecs.CodecInfo | None:
    def decode(data: Any, errors: str = "strict") -> tuple[str, int]:
        return _OldText(data, "latin1"), len(data)

    return codecs.CodecInfo(codecs.latin_1_encode, decode) if name == _OLD_ENCODING else None


codecs.register(_old_codec)


def modern(value: Any, depth: int = 65) -> Any:
    """Return a value whose Python 2 strings are read as UTF-8, or raise ValueError."""
    if type(value) is _OldText:
        return value.encode("latin1").decode()
    if depth and isinstance(value, dict):
        return {modern(key, 0): modern(each, depth - 1) for key, each in value.items()}
    is_list = depth and type(value) in (list, tuple)
    return [modern(each, depth - 1) for each in value] if is_list else value


@contextlib.contextmanager
def _seekable(file: Location) -> Iterator[IO[bytes]]:
    with file.open() as stream:
        method = compression(stream.read(16))
        stream.seek(0)
        if method in (None, "zip"):
            yield stream
            return
    with scratch_file() as (scratch, copy), unpacked(file) as plain:
        while data := plain.read(1 << 20):
            append(scratch, data, str(file))
        with copy.open() as stream:
            yield stream


def load(file: Location, *, trust: bool = False) -> list[Any]:
    """Return the objects that were dumped to a file. It may run code only with `trust`."""
    with _seekable(file) as stream:
        size = stream.seek(0, io.SEEK_END)
        stream.seek(max(0, size - 1))
        last = stream.read()
        stream.seek(0)
        head = stream.read(32)
        stream.seek(0)
        zipped, by_joblib = head.startswith(_ZIP), head[:2] in _ZLIB
        # Protocols 0 and 1 have no header.
        is_pickle = head[:1] == pickle.PROTO or (head[:1] in b"(]}c" and last == b".")
        if not (zipped or by_joblib or is_pickle):
            what = f"starts with {head[:8]!r}" if head else "is empty"
            raise DataError(
                f"{file} is not a pickle or torch.save file: it {what}. Check the path."
            )
        by_torch = _TORCH_MAGIC.to_bytes(10, "little") in head
        try:
            if zipped:
                return [_load_zip(file, stream, size, trust)]
            if by_joblib and not trust:
                raise _RefusedError("is compressed with zlib, as joblib does it")
            objects: list[Any] = []
            while not _at_end(stream):
                if trust:
                    objects.append(_load_trusted(stream, by_torch, by_joblib))
                elif by_torch:
                    objects.append(_load_unzipped(stream, size))
                else:
                    objects.append(_Unpickler(stream).load())
            return objects
        except _RefusedError as error:
            raise DataError(
                f"{file} {error}, and only containers, arrays and tensors of numbers are loaded, "
                "since a pickle can run any code. If you trust its author, pass --trust-pickle."
            ) from None
        except ShardpipeError:
            raise
        except ImportError as error:
            raise DataError(f"{file} needs a module: {error}. Install it.") from None
        except MemoryError:
            raise DataError(
                f"{file} is damaged, or does not fit in memory. Copy it again, or split it into a "
                "folder of smaller files."
            ) from None
        except Exception as error:  # a damaged pickle can raise anything
            raise DataError(
                f"{file} is truncated or damaged ({type(error).__name__}: {error!s:.200}). "
                "Copy or write it again."
            ) from None


def _at_end(stream: IO[bytes]) -> bool:
    """Tell whether only padding is left."""
    start = stream.tell()
    while (block := stream.read(512)) and not block.strip(b"\0 \r\n"):
        pass
    stream.seek(start)
    return not block


class _JoblibError(Exception):
    """The arrays lie between the pickle's instructions, where only joblib finds them."""


class _Trusting(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.endswith("joblib.numpy_pickle"):
            raise _JoblibError
        return super().find_class(module, name)


def _load_trusted(stream: IO[bytes], by_torch: bool, by_joblib: bool = False) -> Any:
    if by_torch:
        import torch

        return torch.load(stream, map_location="cpu", weights_only=False)
    start = stream.tell()
    if not by_joblib:
        with contextlib.suppress(_JoblibError):
            return _Trusting(stream, encoding=_OLD_ENCODING).load()
    stream.seek(start)
    held = require("joblib", "A file that joblib wrote").load(stream)
    if by_joblib:
        stream.seek(0, io.SEEK_END)
    return held


class _Sealed:
    """A function that takes no attributes. NumPy would follow an `__array_interface__` anywhere."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __setstate__(self, _: object) -> None:
        raise _RefusedError("sets attributes on a function")


class _OrderedDict(dict[Any, Any]):
    """Ignores its attributes, for the same reason."""

    def __setstate__(self, _: object) -> None:
        pass


class _Dtype:
    """Stands in for `numpy.dtype`, whose own state could add object fields to any type."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufcSU]\d{1,9}", code):
            held = "Python objects" if code.startswith("O") else f"the type {code[:20]!r}"
            raise _RefusedError(f"holds a NumPy array of {held}")
        self.real = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.real = self.real.newbyteorder(state[1])


def _real(dtype: _Dtype) -> np.dtype[Any]:
    if type(dtype) is not _Dtype:
        raise TypeError("an array has no type")
    return dtype.real


class _Array(np.ndarray[Any, Any]):
    """An array whose state takes a `_Dtype` only."""

    def __setstate__(self, state: Any) -> None:
        *_, shape, dtype, fortran, data = state
        if self.size:  # its memory would be freed under any view
            raise ValueError("an array is filled twice")
        super().__setstate__((1, shape, _real(dtype), fortran, _bytes(data)))


class BFloat16Bits(_Array):
    """A bfloat16 tensor as int16, since NumPy has no such type."""


class _Element(NamedTuple):
    """Stands in for a torch dtype or storage class."""

    name: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("int16" if self.name == "bfloat16" else self.name).newbyteorder("<")


class _Storage(NamedTuple):
    element: _Element
    data: bytes | bytearray


def _bytes(data: Any = b"", encoding: str = "latin1") -> bytes:
    """Before protocol 3, bytes are written as text."""
    if isinstance(data, str) and encoding in ("latin1", "latin-1"):
        return data.encode("latin1")
    if not isinstance(data, bytes | bytearray):
        raise TypeError("bytes were expected")
    return bytes(data)


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> Any:
    flat = np.frombuffer(data if isinstance(data, bytearray) else _bytes(data), _real(dtype))
    if axes is None:
        return flat.reshape(shape, order=order).view(_Array)
    return flat.reshape(shape).transpose(axes).view(_Array)


def _scalar(dtype: _Dtype, data: Any = b"") -> Any:
    real = _real(dtype)
    return np.frombuffer(_bytes(data), real)[0].item() if real.itemsize else real.type().item()


def _tensor(
    storage: _Storage,
    offset: int,
    shape: Any,
    strides: Any,
    _grad: Any,
    _hooks: Any,
    flags: Any = None,
) -> NDArray[Any]:
    if flags:
        raise _RefusedError("holds a conjugated or negated view of a tensor")
    if type(storage) is not _Storage:
        raise TypeError("a tensor has no storage")
    dtype = storage.element.dtype
    kind = BFloat16Bits if storage.element.name == "bfloat16" else _Array
    if 0 in shape:
        return kind(shape, dtype)
    steps = [stride * dtype.itemsize for stride in strides]
    reach = (
        offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    )
    if min(offset, *shape, *strides, 0) < 0 or reach * dtype.itemsize > len(storage.data):
        raise ValueError("a tensor lies outside its storage")
    return kind(shape, dtype, np.frombuffer(storage.data, np.uint8), offset * dtype.itemsize, steps)


def _typed_tensor(storage: _Storage, *rest: Any) -> NDArray[Any]:
    return _tensor(_Storage(_element(rest[5]), storage.data), *rest[:5], *rest[6:])


def _element(given: Any) -> _Element:
    if type(given) is not _Element:
        raise TypeError("a storage has no type")
    return given


def _not_callable(*_: object) -> None:
    raise _RefusedError("calls numpy.ndarray on raw memory")


_ELEMENTS = {
    **{f"torch.{name}Storage": each for name, each in _STORAGES.items()},
    **{f"torch.{each}": each for each in (*_STORAGES.values(), "uint16", "uint32", "uint64")},
    "torch.storage.UntypedStorage": "uint8",
}
_CALLABLES: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.bytes": _bytes,
    "builtins.complex": complex,
    "builtins.dict": dict,
    "builtins.float": float,
    "builtins.frozenset": frozenset,
    "builtins.int": int,
    "builtins.list": list,
    "builtins.set": set,
    "builtins.tuple": tuple,
    "collections.OrderedDict": _OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda items=(), _limit=None: list(items),
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _not_callable,
    "numpy._core.multiarray._reconstruct": lambda *_: _Array((0,), np.int8),
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _from_buffer,
    "torch.Size": tuple,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
    "torch.storage._load_from_bytes": lambda data: _load_unzipped(io.BytesIO(data), len(data)),
}


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, stream: IO[bytes], storage: Callable[[_Element, str, int], _Storage] | None = None
    ) -> None:
        super().__init__(stream, encoding=_OLD_ENCODING)
        self._storage = storage

    def find_class(self, module: str, name: str) -> Any:
        today = re.sub(r"^numpy\.core\b", "numpy._core", module).replace("__builtin__", "builtins")
        if element := _ELEMENTS.get(f"{today}.{name}"):
            return _Element(element)
        if found := _CALLABLES.get(f"{today}.{name}"):
            return _Sealed(found)
        raise _RefusedError(f"names the function or class {f'{module}.{name}'[:200]!r}")

    def persistent_load(self, pid: Any) -> _Storage:
        if self._storage is None or pid[0] != "storage" or any(pid[5:]):
            raise _RefusedError("refers to an object outside the pickle")
        return self._storage(_element(pid[1]), pid[2], pid[4])


def _load_zip(file: Location, stream: IO[bytes], size: int, trust: bool) -> Any:
    with zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
        root = names[0].partition("/")[0]
        if f"{root}/data.pkl" not in names:
            raise DataError(
                f"{file} is a zip archive, such as NumPy's .npz, but none that torch.save wrote. "
                "Unpack it, or use shardpipe.write()."
            )
        stream.seek(0)
        if min(each.header_offset for each in archive.infolist()):
            raise DataError(
                f"{file} holds several results of torch.save, of which only one can be read. Save "
                "one to each file, and convert their folder."
            )
        if trust:
            return _load_trusted(stream, by_torch=True)
        if sum(each.file_size for each in archive.infolist()) > size:
            raise _RefusedError("is a compressed archive, which torch.save does not write")
        if f"{root}/byteorder" in names and archive.read(f"{root}/byteorder") != b"little":
            raise _RefusedError("holds big-endian tensors")
        read = functools.cache(lambda key: archive.read(f"{root}/data/{key}"))
        return _Unpickler(
            io.BytesIO(archive.read(f"{root}/data.pkl")),
            lambda element, key, _: _Storage(element, read(key)),
        ).load()


def _load_unzipped(stream: IO[bytes], size: int) -> Any:
    """Read three pickles of preamble, the object, its storages' names, and their contents."""
    storages: dict[str, _Storage] = {}

    def reserve(element: _Element, key: str, count: int) -> _Storage:
        nonlocal size
        if key not in storages:
            size -= count * element.dtype.itemsize
            if size < 0:
                raise EOFError("its tensors are larger than the file")
            storages[key] = _Storage(element, bytearray(count * element.dtype.itemsize))
        return _Storage(element, storages[key].data)

    magic, _, _, held, keys = (_Unpickler(stream, reserve).load() for _ in range(5))
    if magic != _TORCH_MAGIC or sorted(keys) != sorted(storages):
        raise ValueError("its tensors and storages do not match")
    for key in keys:
        element, data = storages[key]
        stated = int.from_bytes(stream.read(8), "little") * element.dtype.itemsize
        if not stated == stream.readinto(data) == len(data):  # type: ignore[attr-defined]
            raise EOFError("a tensor is cut short")
    return held
