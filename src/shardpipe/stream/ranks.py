"""Find this process's data-parallel rank, and its share of the machine."""

import contextlib
import multiprocessing
import os
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardpipe import system
from shardpipe.errors import UsageError
from shardpipe.options import whole_number

_MOST_WORKERS = 16


class Place:
    """A stream's rank and world size: those that were given, or else the job's."""

    #: Whether this process, as one of srun's or mpirun's tasks, has read only its share of a stream.
    has_split_tasks = False

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        self._world = None if world_size is None else whole_number("world_size", world_size, 1)
        self._spawned_from: dict[int, tuple[int, int] | None] = {}  # by the parent's pid

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker has no process group, so it needs this process's rank. That is
        # stored under this pid, so that a rank of `torch.multiprocessing.spawn` does not use it.
        found = {}
        if system.is_spawning():
            with contextlib.suppress(UsageError):  # raised again where the answer is needed
                found[os.getpid()] = _detect()
        return {**self.__dict__, "_spawned_from": found}

    def find(self) -> tuple[int, int]:
        """Return rank and world size. They are not cached, because the group may start later."""
        rank, world = self._rank, self._world
        if rank is None and world == 1:
            rank = 0
        if rank is None or world is None:
            found_rank, found_world = self._of_job() or (0, 1)
            if rank is None and world != found_world and world is not None:
                raise UsageError(
                    f"world_size={world} is not the job's {found_world}. Pass rank= too."
                )
            rank, world = found_rank if rank is None else rank, world or found_world
        if not 0 <= rank < world:
            raise UsageError(
                f"rank={rank} is outside world_size={world}. Ranks count from 0: pass the "
                "data-parallel rank and world size, or neither."
            )
        return rank, world

    def check_split(self) -> None:
        """Raise if each task of srun or mpirun would read every sample, unless that was asked for."""
        tasks = system.launched_tasks()
        if not tasks or tasks.total == 1:
            return
        if self._rank is None and self._world is None and not self._of_job():
            raise UsageError(
                f"This process is one of {tasks.total} that srun or mpirun started, but there is no "
                "process group and WORLD_SIZE is not set, so each of them would read every sample. To "
                "split the data, call torch.distributed.init_process_group() before iterating, or "
                f"give the Stream rank=int(os.environ[{tasks.rank_variable!r}]) and "
                f"world_size=int(os.environ[{tasks.size_variable!r}]). If they are separate runs, as "
                "in a sweep, pass world_size=1."
            )
        Place.has_split_tasks |= self.find()[1] > 1

    def _of_job(self) -> tuple[int, int] | None:
        # The rank's own process is this one or, in a DataLoader worker, its parent.
        parent = multiprocessing.parent_process() if get_worker_info() else None
        return self._spawned_from.get((parent and parent.pid) or os.getpid()) or _detect()


def check_can_gather() -> None:
    """Raise if this process is one of several ranks, and has no group to reach the others."""
    is_split = Place.has_split_tasks and system.launched_tasks()
    if not has_process_group() and (is_split or os.environ.get("WORLD_SIZE", "1") != "1"):
        raise UsageError(
            "This process is one of several ranks, but there is no process group, so gather would "
            "return only this rank's samples. Call torch.distributed.init_process_group() first."
        )


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _detect() -> tuple[int, int] | None:
    """Return rank and world size from the process group, else from torchrun's variables."""
    if has_process_group():
        return dist.get_rank(), dist.get_world_size()
    if "WORLD_SIZE" not in os.environ:
        return None
    world_size = _variable("WORLD_SIZE")
    if world_size > 1 and "RANK" not in os.environ:
        raise UsageError(
            f"WORLD_SIZE is {world_size}, but RANK is not set and there is no process group yet. "
            "Call torch.distributed.init_process_group() first, or pass rank= and world_size=."
        )
    return _variable("RANK") if "RANK" in os.environ else 0, world_size


def default_workers() -> int:
    """Return this rank's share of the cores, less one for the trainer if the share is over 4."""
    share = system.cores_of_rank()
    return max(1, min(share - (share > 4), _MOST_WORKERS))


def _variable(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise UsageError(f"{name} is {os.environ[name]!r}. Set it to a whole number.") from None
