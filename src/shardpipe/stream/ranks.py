"""Find this process's data-parallel rank, and its share of the machine."""

import multiprocessing
import os

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardpipe import system
from shardpipe.errors import UsageError

_MOST_WORKERS = 16


def detect() -> tuple[int, int]:
    """Return rank and world size from the process group, else from torchrun's variables."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "WORLD_SIZE" not in os.environ:
        return 0, 1
    world_size = _variable("WORLD_SIZE")
    if world_size > 1 and "RANK" not in os.environ:
        raise UsageError(
            f"WORLD_SIZE is {world_size}, but RANK is not set and there is no process group yet. "
            "Call torch.distributed.init_process_group() first, or pass rank= and world_size=."
        )
    return _variable("RANK") if "RANK" in os.environ else 0, world_size


def trainer_id() -> int:
    """Return the id of the rank's own process: this one or, in a DataLoader worker, its parent."""
    parent = multiprocessing.parent_process() if get_worker_info() else None
    return (parent and parent.pid) or os.getpid()


def check(rank: int, world_size: int) -> None:
    """Refuse a rank outside its world."""
    if not 0 <= rank < world_size:
        raise UsageError(
            f"rank={rank} is outside world_size={world_size}. Ranks count from 0: pass the "
            "data-parallel rank and world size, or neither."
        )


def default_workers() -> int:
    """Share the usable cores among the node's ranks, leaving one for the trainer if it can spare."""
    # Slurm binds each of its tasks to cores of its own; torchrun's ranks share theirs.
    bound = "SLURM_CPUS_PER_TASK" in os.environ and "LOCAL_WORLD_SIZE" not in os.environ
    share = system.usable_cores() // (1 if bound else system.ranks_on_node())
    return max(1, min(share - (share > 4), _MOST_WORKERS))


def _variable(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise UsageError(f"{name} is {os.environ[name]!r}. Set it to a whole number.") from None
