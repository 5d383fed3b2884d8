"""`Collate`: samples to a batch, with a layout per field that no batch's content can change."""

import functools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shardpipe.dataset.reading import Allocate, ArrayColumn
from shardpipe.dataset.sample import LIST, STACK, Batching, batching_of
from shardpipe.errors import UsageError


class Collate:
    """The default collate, adjustable.

    Strings become lists, numbers and fixed shapes are stacked, and sequences are padded
    batch-first and get `<field>_lengths`. `pad` names further sequences, or other values to pad
    with; `lists` names fields to leave as lists, and `stack` those that your transform has given
    one shape; `drop` names keys to leave out of the batch.
    """

    def __init__(
        self,
        *,
        pad: Mapping[str, float] | None = None,
        lists: Iterable[str] = (),
        stack: Iterable[str] = (),
        drop: Iterable[str] = (),
    ) -> None:
        if not isinstance(pad, Mapping | None) or not all(
            isinstance(value, numbers.Real) for value in (pad or {}).values()
        ):
            raise UsageError('pad maps fields to numbers, as in Collate(pad={"labels": -100}).')
        self._chosen = {name: Batching("pad", value) for name, value in (pad or {}).items()}
        for names, batching in ((lists, LIST), (stack, STACK)):
            self._chosen |= dict.fromkeys([names] if isinstance(names, str) else names, batching)
        self._drop = frozenset([drop] if isinstance(drop, str) else drop)

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> Any:
        return self._on_device(self._from_samples(samples, np.empty), np.empty)

    def _finish(self, batch: dict[str, Any], allocate: Allocate) -> Any:
        """Reshape the finished batch. Subclasses that do so here keep the fast path."""
        return batch

    def _on_device(self, batch: Any, allocate: Allocate) -> Any:
        """The last step, for work that makes a batch larger. A Loader does it on its GPU."""
        return batch

    def _from_samples(self, samples: Sequence[Mapping[str, Any]], allocate: Allocate) -> Any:
        names = None
        for sample in samples:
            if not isinstance(sample, Mapping):
                raise UsageError(
                    f"Collate needs dicts, but a sample is a {type(sample).__name__}. Return the "
                    "sample from your transform, or pass a collate_fn of your own."
                )
            own = sample.keys() - self._drop
            if own != (names := own if names is None else names):
                odd = sorted(own ^ names)
                raise UsageError(
                    f"Samples {samples[0].get('__key__')!r} and {sample.get('__key__')!r} differ "
                    f"in the fields {odd}. Use Collate(drop={odd}) or select_fields()."
                )
        columns = {n: [each[n] for each in samples] for n in samples[0] if n not in self._drop}
        batch = self._from_columns(columns, slice(None), batching_of(samples[0]), allocate)
        return self._finish(batch, allocate)

    def _from_columns(
        self,
        columns: Mapping[str, Any],
        run: slice,
        declared: Mapping[str, Batching],
        allocate: Allocate,
    ) -> dict[str, Any]:
        """Batch a run of the columns. The batch may hold NumPy arrays, which `cut` then finishes."""
        batch: dict[str, Any] = {}
        for name, values in columns.items():
            if name in self._drop:
                continue
            layout, pad = self._chosen.get(name) or declared.get(name, STACK)
            lengths = None
            if layout == "list":
                batch[name] = _as_list(values[run])
            elif type(values) is np.ndarray:
                batch[name] = values
            elif type(values) is ArrayColumn:
                batch[name], lengths = _join(name, values, run, layout == "pad", pad, allocate)
            else:
                batch[name], lengths = _gather(name, values[run], layout == "pad", pad, allocate)
                lengths = None if lengths is None else torch.from_numpy(np.array(lengths, np.int64))
            if lengths is not None:
                label = f"{name}_lengths"
                if label not in self._drop and label not in columns:
                    batch[label] = lengths
        return batch


def cut(batch: dict[str, Any], run: slice) -> dict[str, Any]:
    """Turn the arrays in a batch from columns into tensors. Flat ones are still whole columns."""
    for name, values in batch.items():
        if type(values) is np.ndarray:
            batch[name] = torch.from_numpy(values[run].copy() if values.ndim == 1 else values)
    return batch


def empty(shape: Sequence[int], dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
    """Allocate a tensor of any type, those that NumPy lacks included."""
    count = int(np.prod(shape)) * dtype.itemsize
    if not count:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(allocate((count,), np.uint8)).view(dtype).view(tuple(shape))


def _as_list(values: Any) -> list[Any]:
    flat = isinstance(values, torch.Tensor | np.ndarray) and values.ndim == 1
    return values.tolist() if flat else list(values)


def _join(
    name: str, column: ArrayColumn, run: slice, padded: bool, pad: float, allocate: Allocate
) -> tuple[Any, Any]:
    """As `_gather`, for arrays that are still bytes. The lengths are those of the whole column."""
    if padded and pad:
        _check_pad(name, pad, column.dtype)
    elif not padded and np.ptp(column.lengths[run]):
        raise _mismatch(name, column[run], padded)
    return column.padded(run, pad, allocate), column.lengths if padded else None


def _gather(
    name: str, values: Any, padded: bool, pad: float, allocate: Allocate
) -> tuple[Any, Any]:
    """Return a field's batch, and its lengths if it is a sequence."""
    if isinstance(values, torch.Tensor):
        return values, [values.shape[1]] * len(values) if padded and values.ndim > 1 else None
    first = values[0]
    if isinstance(first, numbers.Number | np.bool_):
        array = np.array(values) if all(np.isscalar(each) for each in values) else np.array(None)
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else values, None
    if not (isinstance(first, torch.Tensor | np.ndarray) or (padded and isinstance(first, list))):
        return values, None
    tensors = [each if type(each) is torch.Tensor else _as_tensor(name, each) for each in values]
    padded = padded and tensors[0].ndim > 0
    shapes = {tensor.shape[padded:] if tensor.ndim else None for tensor in tensors}
    if len(shapes) > 1:
        raise _mismatch(name, tensors, padded)
    dtype = next((tensor.dtype for tensor in tensors if tensor.numel()), tensors[0].dtype)
    for tensor in tensors:
        if tensor.dtype != dtype and tensor.numel():
            dtype = torch.promote_types(dtype, tensor.dtype)
    lengths = [len(tensor) for tensor in tensors] if padded else []
    shape = (max(lengths), *tensors[0].shape[1:]) if padded else tensors[0].shape
    out = empty((len(tensors), *shape), dtype, allocate)
    with torch.no_grad():
        if not padded:
            return torch.stack([tensor.to(dtype) for tensor in tensors], out=out), None
        _check_pad(name, pad, dtype)
        for target, tensor, length in zip(out, tensors, lengths, strict=True):
            target[:length], target[length:] = tensor, pad
    return out, lengths


@functools.lru_cache
def _check_pad(name: str, pad: float, dtype: torch.dtype) -> None:
    """Refuse a value that would wrap around, overflow or lose its fraction."""
    if dtype.is_floating_point or dtype.is_complex:
        fits = not math.isfinite(pad) or abs(pad) <= torch.finfo(dtype).max
    elif dtype is torch.bool:
        fits = pad in (0, 1)
    else:
        fits = torch.iinfo(dtype).min <= pad <= torch.iinfo(dtype).max and pad == int(pad)
    if not fits:
        raise UsageError(
            f"The field {name!r} is {dtype}, which cannot hold the pad value {pad}. Choose another "
            f"with Collate(pad={{{name!r}: ...}}), or change the field's type in a transform."
        )


def _as_tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.as_subclass(torch.Tensor)
    try:
        return torch.tensor(np.ascontiguousarray(value) if np.ndim(value) else value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"The field {name!r} holds a {type(value).__name__} that is no array of numbers. Use "
            f"Collate(lists=[{name!r}])."
        ) from None


def _mismatch(name: str, tensors: list[torch.Tensor], padded: bool) -> UsageError:
    first = tensors[0].shape
    other = next(
        each.shape
        for each in tensors
        if each.shape[padded:] != first[padded:] or len(each.shape) != len(first)
    )
    remedy = f"Collate(lists=[{name!r}]) to keep a list"
    if len(first) == len(other) and first[1:] == other[1:]:
        remedy = f"Collate(pad={{{name!r}: 0}}) to pad it, or {remedy}"
    return UsageError(
        f"The field {name!r} has the shapes {list(first)} and {list(other)} in one batch. Pass "
        f"collate_fn={remedy}."
    )
