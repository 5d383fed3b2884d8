"""What a `Stream` checks and does for a stock `DataLoader`, whose workers each iterate a copy of it."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch

from shardpipe import system
from shardpipe.errors import UsageError
from shardpipe.stream.tensors import SMALL_BYTES, map_tensors

TORCH_LOADERS = ("torch.utils.data", "torchdata.stateful_dataloader")


class Caller(NamedTuple):
    """The part of a `DataLoader` that iterates a stream, itself or through another dataset."""

    fetcher: object
    passes_batches_on: bool  # the trainer gets each item of the stream as it is


def check_callers(*, batched: bool, world_size: int) -> Caller:
    """Raise if a caller would batch the batches again, or split one rank's among all ranks.

    A dataset is not told who iterates it, so this inspects the stack, which forked workers inherit.
    """
    found = None
    for depth, (module, frame) in enumerate(system.callers(), 1):
        if module == "accelerate.data_loader" and world_size > 1:
            raise UsageError(
                "Accelerate would split this rank's batches among all ranks again, and most samples "
                "would be lost. Use shardpipe.Loader(stream), which prepare() leaves alone."
            )
        if module == "torch.utils.data._utils.fetch" and not found:
            is_direct, batches = depth == 2, frame.f_locals.get("auto_collation")
            if batched and is_direct and batches:
                raise UsageError(
                    "This Stream yields whole batches, which DataLoader would batch again. Use "
                    "shardpipe.Loader(stream), or DataLoader(stream, batch_size=None)."
                )
            found = Caller(frame.f_locals["self"], is_direct and not batches)
    return found or Caller(None, passes_batches_on=False)


def pool_small(batch: Any) -> Any:
    """Put small tensors of one type in one storage, because `DataLoader` sends a file per storage."""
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
