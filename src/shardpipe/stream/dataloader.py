"""What a `Stream` checks and does for a stock `DataLoader`, whose workers each iterate a copy of it."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import get_worker_info

from shardpipe import system
from shardpipe.errors import UsageError
from shardpipe.stream.cursor import Cursor
from shardpipe.stream.tensors import SMALL_BYTES, map_tensors

_ACCELERATE = "accelerate.data_loader"


def check_callers(*, batched: bool, world_size: int) -> tuple[object, bool]:
    """Raise if a caller would batch the batches again, or split one rank's among all ranks.

    Return the `DataLoader`'s fetcher, if one is calling, and whether the pass can be counted.
    A dataset is not told who iterates it, so this inspects the stack, which forked workers inherit.
    """
    fetcher, passes_on, reads_ahead = None, False, False
    for depth, (module, frame) in enumerate(system.callers(), 1):
        reads_ahead |= module == _ACCELERATE
        if reads_ahead and world_size > 1:
            raise UsageError(
                "Accelerate would split this rank's batches among all ranks again, and most samples "
                "would be lost. Use shardpipe.Loader(stream), which prepare() leaves alone."
            )
        if module == "torch.utils.data._utils.fetch" and fetcher is None:
            is_direct, batches = depth == 2, frame.f_locals.get("auto_collation")
            if batched and is_direct and batches:
                raise UsageError(
                    "This Stream yields whole batches, which DataLoader would batch again. Use "
                    "shardpipe.Loader(stream), or DataLoader(stream, batch_size=None)."
                )
            fetcher, passes_on = frame.f_locals["self"], is_direct and not batches
    return fetcher, not reads_ahead and (passes_on or get_worker_info() is None)


def check_set_epoch(cursor: Cursor, epoch: int) -> None:
    """Raise if Accelerate, which sets its own epoch before each loop, would undo a position."""
    callers = ((module, frame.f_code.co_name) for module, frame in system.callers())
    if (_ACCELERATE, "__iter__") not in callers:
        return
    if latest := cursor.latest:  # a look asks for two batches, since Accelerate reads ahead
        repeats = latest.start.epoch == epoch and latest.asked > 2 and not latest.has_ended
        is_undone = repeats and cursor.schedule.identity.shuffle
    else:
        is_undone = (cursor.position.epoch, cursor.position.step) != (epoch, 0)
    if is_undone:
        raise UsageError(
            f"Accelerate would move this Stream to the start of epoch {epoch}, and not go on from its "
            "position. Use shardpipe.Loader(stream), which prepare() leaves alone."
        )


def outer_count() -> Callable[[], int] | None:
    """If a `DataLoader` in this process is asking, return a count of its batches since now."""
    for module, frame in system.callers():
        if module == "torch.utils.data.dataloader" and frame.f_code.co_name == "__next__":
            outer = weakref.proxy(frame.f_locals["self"])
            first = outer._num_yielded  # noqa: SLF001
            return lambda: outer._num_yielded - first  # noqa: SLF001
    return None


def pool_small(batch: Any) -> Any:
    """Put small tensors of one type in one storage, because `DataLoader` sends a file per storage."""
    found: list[torch.Tensor] = []
    map_tensors(batch, found.append, plain=True)
    groups: dict[torch.dtype, list[torch.Tensor]] = defaultdict(list)
    for tensor in filter(_is_small, found):
        groups[tensor.dtype].append(tensor.flatten())
    pieces = {dtype: iter(torch.cat(own).split([*map(len, own)])) for dtype, own in groups.items()}

    def pooled(tensor: torch.Tensor) -> Any:
        return next(pieces[tensor.dtype]).view(tensor.shape) if _is_small(tensor) else tensor

    return map_tensors(batch, pooled, plain=True)


def _is_small(tensor: torch.Tensor) -> bool:
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.is_cpu
    special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    return plain and not special and tensor.nbytes < SMALL_BYTES
