"""Find this process's data-parallel rank, and its share of the machine."""

import os

import torch.distributed as dist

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


def check(rank: int, world_size: int) -> None:
    """Refuse a rank outside its world."""
    if not 0 <= rank < world_size:
        raise UsageError(
            f"rank={rank} is outside world_size={world_size}. Ranks count from 0: pass the "
            "data-parallel rank and world size, or neither."
        )


def default_workers() -> int:
    """Share the usable cores among the node's ranks, leaving one for the trainer if it can spare."""
    names = ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    values = [os.environ.get(name, "") for name in names]
    ranks = next((int(value) for value in values if value.isdigit() and int(value)), 1)
    cores = system.usable_cores()
    # A launcher that binds each rank to its own cores has shared them out already.
    bound = ranks > 1 and "SLURM_CPUS_PER_TASK" in os.environ and not values[0]
    share = cores if bound else cores // ranks
    return max(1, min(share - (share > 4), _MOST_WORKERS))


def _variable(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise UsageError(f"{name} is {os.environ[name]!r}. Set it to a whole number.") from None
