"""What a `Loader` holds only while it runs: its workers, and the mover to its device."""

import os
import weakref
from typing import Any

import torch

from shardpipe.loader.device import CudaMover, Mover
from shardpipe.loader.pool import Pool


class Running:
    """A Loader's pool and mover. Only the process that made them may use them."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.pool: Pool | None = None
        self.mover: Mover | None = None
        self._release: Any = None

    def start_mover(self, device: torch.device, kept: frozenset[str]) -> None:
        """Make the mover, which is closed by `stop` or when this object is deleted."""
        kind = CudaMover if device.type == "cuda" else Mover
        self.mover = kind(device, kept)
        self._release = weakref.finalize(self, _close_mover, self.mover, self.owner)

    def stop(self) -> None:
        """Close the mover, then end the workers."""
        release, pool = self._release, self.pool
        self.pool = self.mover = self._release = None
        if release is not None:
            release()
        if pool is not None:
            pool.close()


def _close_mover(mover: Mover, owner: int) -> None:
    if os.getpid() == owner:
        mover.close()
