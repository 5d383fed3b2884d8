"""Apply a function to all the tensors of a batch, however they are nested."""

import copy
import operator
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

#: Below this size, a tensor costs less to copy than to hand over in memory of its own.
SMALL_BYTES = 16 << 10


def map_tensors(
    value: Any,
    function: Callable[[torch.Tensor], Any],
    *,
    plain: bool = False,
    skip: Container[str] = (),
) -> Any:
    """Apply a function to every tensor within mappings, lists and tuples.

    With `plain`, only exact dicts, OrderedDicts, lists and tuples are searched, and not subclasses
    or other mappings. If `value` is a mapping, its keys in `skip` are left unchanged.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    if plain and type(value) not in (dict, OrderedDict, list, tuple):
        return value
    if isinstance(value, PackedSequence):  # its `batch_sizes` must stay on the CPU
        data, _, *orders = value
        return PackedSequence(function(data), value.batch_sizes, *map_tensors(orders, function))
    if isinstance(value, Mapping):
        result: Any = copy.copy(value) if hasattr(value, "__setitem__") else {}
        for key, each in value.items():
            result[key] = each if key in skip else map_tensors(each, function, plain=plain)
        return result
    if isinstance(value, list | tuple) and value:
        if isinstance(value[0], str) and set(map(type, value)) == {str}:  # as the keys are
            return value
        items = [map_tensors(each, function, plain=plain) for each in value]
        if any(map(operator.is_not, items, value)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and values of a COO tensor, coalesced or not."""
    return tensor._indices(), tensor._values()  # noqa: SLF001
