"""Refuse the wrappers that would lose or garble a stream's batches without an error.

A dataset is not told who iterates it, so this looks at the callers. Forked workers inherit them.
"""

import inspect

from shardpipe.errors import UsageError

_TORCH_LOADERS = ("torch.utils.data", "torchdata.stateful_dataloader")


def check_callers(*, batched: bool, world_size: int) -> None:
    """Raise if a caller batches batches again, or splits one rank's lane among all ranks."""
    frame = inspect.currentframe()
    depth = 0
    while frame := frame and frame.f_back:
        depth += 1
        module = frame.f_globals.get("__name__", "")
        if module == "accelerate.data_loader" and world_size > 1:
            raise UsageError(
                "Accelerate would split this rank's batches among all ranks again, and most samples "
                "would never come. Use shardpipe.Loader(stream), which prepare() leaves alone."
            )
        direct = depth == 2 and module.startswith(_TORCH_LOADERS)
        if batched and direct and frame.f_locals.get("auto_collation"):
            raise UsageError(
                "This Stream yields whole batches, which DataLoader would batch again. Use "
                "shardpipe.Loader(stream), or DataLoader(stream, batch_size=None)."
            )
