"""`gather`: collect results from ranks whose batches differ in size.

Results are sent as pickled objects. Those need no common shape, and torch moves them to the device
that the backend requires.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardpipe.errors import UsageError
from shardpipe.stream import filler_marks
from shardpipe.stream.ranks import check_can_gather, has_process_group
from shardpipe.stream.tensors import map_tensors


def gather(batch: Mapping[str, Any], values: Any, *, group: Any = None) -> Any:
    """Return the values of all ranks' samples, without fillers.

    Every rank must call it at every step, and their batches may differ in size. Each gets the same
    result: rank 0's samples, then rank 1's, and so on, with tensors on the CPU. To know which
    sample a value belongs to, gather `batch["__key__"]` or `batch["__index__"]` too. A single
    process needs no process group.

    Under NCCL, it sends through the GPU that holds the values or the batch, or else the current
    one. It has been run on gloo, and not yet on NCCL.

    Args:
        batch: This rank's batch. A `collate_fn` of your own must keep `__filler__`, as
            `ModelInputs(keep="__filler__")` does.
        values: A tensor, array or list with one entry for each sample, or a dict of these. Tensors
            must agree in all dimensions but the first, so pass padded sequences as `list(tensor)`.
        group: The data-parallel process group, under tensor or pipeline parallelism.

    Raises:
        ShardpipeError: If `__filler__` is missing, a value has another number of entries, the
            ranks' tensors differ in more than their first dimension, or there are several ranks
            and no process group.

    Example:
        >>> stream = sp.Stream(data, batch_size=32)
        >>> correct = torch.cat([sp.gather(batch, batch["label"] == 0) for batch in stream])
        >>> len(correct)
        100
    """
    check_can_gather()
    if isinstance(batch, Mapping) and "__filler__" in batch:
        fillers = batch["__filler__"]
    elif (fillers := filler_marks.kept_by(batch)) is None:
        raise UsageError(
            "gather needs the batch's '__filler__' to leave out repeated samples, and this batch "
            "has none. Pass the batch as it came, and keep that key in your collate_fn, as with "
            "ModelInputs(keep='__filler__')."
        )
    real = ~torch.as_tensor(fillers, dtype=torch.bool).cpu().reshape(-1)
    return _join(exchange(_select(values, real, "values"), group, near=batch), "values")


def exchange(value: Any, group: Any = None, *, near: Any = None) -> list[Any]:
    """Return every rank's value, with copies of its tensors on the CPU.

    NCCL sends through the GPU that holds a tensor of `value` or `near`, else the current one.
    """
    gpus: list[torch.device] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda:
            gpus.append(tensor.device)
        return tensor  # map_tensors stores this, and a mapping's copy may share its contents

    map_tensors([value, near], note)
    # Copy, because a view would be pickled with all of its storage.
    value = map_tensors(value, lambda tensor: tensor.detach().to("cpu", copy=True))
    if not has_process_group():
        return [value]
    values = [None] * dist.get_world_size(group)
    with torch.cuda.device(gpus[0]) if gpus else contextlib.nullcontext():
        dist.all_gather_object(values, value, group)
    return values


def _select(values: Any, real: torch.Tensor, name: str) -> Any:
    if isinstance(values, Mapping):
        return {key: _select(each, real, f"{name}[{key!r}]") for key, each in values.items()}
    is_array = isinstance(values, torch.Tensor | np.ndarray)
    shape = tuple(values.shape) if is_array else (len(values),) if type(values) is list else None
    if shape is None or shape[:1] != real.shape:
        found = f"is a {type(values).__name__}" if shape is None else f"has the shape {list(shape)}"
        raise UsageError(
            f"In gather, {name} {found}, and the batch has {len(real)} samples. Pass a tensor or "
            "list with one entry for each sample, fillers included, or a dict of these."
        )
    if is_array:
        return values[real if isinstance(values, torch.Tensor) else real.numpy()]
    return [each for each, kept in zip(values, real.tolist(), strict=True) if kept]


def _join(parts: Sequence[Any], name: str) -> Any:
    first = parts[0]
    if isinstance(first, dict):
        return {key: _join([part[key] for part in parts], f"{name}[{key!r}]") for key in first}
    if isinstance(first, list):
        return [each for part in parts for each in part]
    if any(part.shape[1:] != first.shape[1:] for part in parts):
        raise UsageError(
            f"In gather, the ranks' {name} have the shapes {[list(part.shape) for part in parts]}, "
            "which cannot be joined. Pad them to one shape, or pass list(tensor) to get a list."
        )
    return torch.cat(list(parts)) if isinstance(first, torch.Tensor) else np.concatenate(parts)
