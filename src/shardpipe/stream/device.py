"""Move batches to the training device, from pinned memory and on a side stream where it is CUDA."""

import mmap
from collections import deque
from typing import Any

import numpy as np
import torch

from shardpipe.errors import UsageError
from shardpipe.stream.handover import SlotReader
from shardpipe.stream.tensors import map_tensors, sparse_parts


def parse_device(device: str | int | torch.device) -> torch.device:
    """Return the device, if this machine has it."""
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(f"device is {device!r}. Give one such as 'cuda' or 'cuda:1'.") from None
    if parsed.type == "cuda" and not torch.cuda.is_available():
        raise UsageError(
            f"device is '{parsed}', but PyTorch finds no CUDA device. Leave device out."
        )
    return parsed


class Mover:
    """Copies batches to a device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def pin(self, slot: SlotReader) -> None:
        """Prepare a slot's memory for copies."""

    def move(self, batch: Any) -> Any:
        """Return the batch on the device."""
        return map_tensors(batch, lambda tensor: tensor.to(self._device))

    def close(self) -> None:
        """Let go of the slots."""


class CudaMover(Mover):
    """Copies on a side stream, so that the copy overlaps the steps that are still queued."""

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self._stream = torch.cuda.Stream(self._device)
        self._copying: deque[tuple[torch.cuda.Event, list[torch.Tensor]]] = deque()
        self._pinned: dict[SlotReader, mmap.mmap] = {}

    def pin(self, slot: SlotReader) -> None:
        if slot.memory is None or self._pinned.get(slot) is slot.memory:
            return
        self._unpin(slot)
        with torch.cuda.device(self._device):
            status = torch.cuda.cudart().cudaHostRegister(
                _address(slot.memory), len(slot.memory), 0
            )
        torch.cuda.check_error(int(status))
        self._pinned[slot] = slot.memory

    def move(self, batch: Any) -> Any:
        while self._copying and self._copying[0][0].query():
            self._copying.popleft()
        training = torch.cuda.current_stream(self._device)
        sources: list[torch.Tensor] = []

        def copy_over(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_nested or tensor.layout not in (torch.strided, torch.sparse_coo):
                with torch.cuda.stream(training):  # its memory cannot be marked as in use there
                    return tensor.to(self._device)
            sources.append(tensor)
            moved = tensor.to(self._device, non_blocking=True)
            for part in sparse_parts(moved) if moved.is_sparse else (moved,):
                part.record_stream(training)
            return moved

        with torch.cuda.stream(self._stream):
            result = map_tensors(batch, copy_over)
        done = self._stream.record_event()
        training.wait_event(done)
        self._copying.append((done, sources))  # holds the slot until the copy has read it
        return result

    def close(self) -> None:
        self._stream.synchronize()
        self._copying.clear()
        for slot in list(self._pinned):
            self._unpin(slot)

    def _unpin(self, slot: SlotReader) -> None:
        if (memory := self._pinned.pop(slot, None)) is not None:
            self._stream.synchronize()
            torch.cuda.cudart().cudaHostUnregister(_address(memory))


def _address(memory: mmap.mmap) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data
