"""Work on all the tensors of a batch, whatever holds them."""

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

#: Below this size, a tensor costs less to copy than to hand over in memory of its own.
SMALL_BYTES = 16 << 10


def map_tensors(value: Any, function: Callable[[torch.Tensor], Any], *, plain: bool = False) -> Any:
    """Apply a function to every tensor within mappings, lists and tuples.

    With `plain`, other mappings than dicts, and subclasses of all three, are left as they are.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    if plain and type(value) not in (dict, list, tuple):
        return value
    if isinstance(value, PackedSequence):  # whose `batch_sizes` must stay on the CPU
        data, _, *orders = value
        return PackedSequence(function(data), value.batch_sizes, *map_tensors(orders, function))
    if isinstance(value, Mapping):
        result: Any = copy.copy(value) if hasattr(value, "__setitem__") else {}
        for key, each in value.items():
            result[key] = map_tensors(each, function, plain=plain)
        return result
    if isinstance(value, list | tuple) and value and not _all_text(value):
        items = [map_tensors(each, function, plain=plain) for each in value]
        if any(map(operator.is_not, items, value)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _all_text(values: list[Any] | tuple[Any, ...]) -> bool:
    return isinstance(values[0], str) and set(map(type, values)) == {str}


def pool_small(batch: Any) -> Any:
    """Put small tensors of one type in one storage: `DataLoader` sends a file for each storage."""
    found: list[torch.Tensor] = []
    map_tensors(batch, found.append, plain=True)
    groups: dict[torch.dtype, list[torch.Tensor]] = defaultdict(list)
    for tensor in filter(_is_small, found):
        groups[tensor.dtype].append(tensor.flatten())
    pieces = {
        dtype: iter(torch.cat(group).split([len(each) for each in group]))
        for dtype, group in groups.items()
    }

    def pooled(tensor: torch.Tensor) -> Any:
        return next(pieces[tensor.dtype]).view(tensor.shape) if _is_small(tensor) else tensor

    return map_tensors(batch, pooled, plain=True)


def _is_small(tensor: torch.Tensor) -> bool:
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.is_cpu
    special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    return plain and not special and tensor.nbytes < SMALL_BYTES
