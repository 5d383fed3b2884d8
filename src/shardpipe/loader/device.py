"""Move batches to the training device, from pinned memory and on a side stream where it is CUDA."""

import contextlib
import mmap
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shardpipe import system
from shardpipe.errors import UsageError
from shardpipe.loader.handover import SlotReader
from shardpipe.stream.pipeline import BatchResult
from shardpipe.stream.tensors import map_tensors, sparse_parts

#: Mappings that CUDA failed to unpin. If their addresses were reused, CUDA would read the old pages.
_never_unmapped: list[mmap.mmap] = []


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
    """Copies batches to a device, except for the keys in `kept`."""

    pins = False

    def __init__(self, device: torch.device, kept: frozenset[str]) -> None:
        self._device = device
        self._kept = kept

    def pin(self, slot: SlotReader) -> None:
        """Prepare a slot's memory for copies."""

    def start(self, batch: Any) -> Callable[[], Any]:
        """Start a copy, and return a function that finishes it and returns the batch on the device."""
        return lambda: self._map(batch, lambda tensor: tensor.to(self._device))

    def close(self) -> None:
        """Release the slots."""

    def _map(self, batch: Any, function: Callable[[torch.Tensor], Any]) -> Any:
        if self._kept and not (isinstance(batch, Mapping) and self._kept <= set(batch)):
            found = list(batch) if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
            raise UsageError(
                f"keep_on_cpu names {sorted(self._kept)}, but the batch that is moved is {found}. "
                "Name keys that it has before any device_transform."
            )
        return map_tensors(batch, function, skip=self._kept)


def with_copies(
    results: Iterator[BatchResult], mover: Mover, has_next: Callable[[], bool]
) -> Iterator[BatchResult]:
    """Replace each batch by what `mover.start` returns, and start the next copy before yielding.

    The next copy starts early only if `has_next()`, so no batch waits for a later one. An error in
    the next batch is raised after the present batch has been yielded.
    """
    started: deque[BatchResult] = deque()

    def start_next() -> None:
        result = next(results)
        started.append(result._replace(batch=mover.start(result.batch)))

    while True:
        if not started:
            start_next()
        try:
            if has_next():
                start_next()
        except Exception:
            yield started.popleft()
            raise
        yield started.popleft()


class CudaMover(Mover):
    """Copies on a side stream, so that the copy overlaps the trainer's step."""

    pins = True

    def __init__(self, device: torch.device, kept: frozenset[str]) -> None:
        index = _default_gpu() if device.index is None else device.index
        super().__init__(torch.device("cuda", index), kept)
        self._stream = torch.cuda.Stream(self._device)
        self._copying: deque[tuple[torch.cuda.Event, list[torch.Tensor]]] = deque()
        self._pinned: dict[SlotReader, mmap.mmap] = {}
        self._can_pin = True

    def pin(self, slot: SlotReader) -> None:
        if slot.memory is None or self._pinned.get(slot) is slot.memory:
            return
        self._unpin(slot)
        if not self._can_pin:
            return
        if error := self._call("cudaHostRegister", _address(slot.memory), len(slot.memory), 0):
            self._can_pin = False
            warnings.warn(
                f"CUDA cannot pin a batch's memory ({error}), so batches are copied from ordinary "
                "memory, which is slower. If the node is short of memory, use fewer num_workers or a "
                "smaller prefetch.",
                stacklevel=1,
            )
        else:
            self._pinned[slot] = slot.memory

    def start(self, batch: Any) -> Callable[[], Any]:
        while self._copying and self._copying[0][0].query():
            self._copying.popleft()
        sources: list[torch.Tensor] = []

        def copy_over(tensor: torch.Tensor) -> torch.Tensor:
            if not _can_change_streams(tensor):
                return tensor
            sources.append(tensor)
            return tensor.to(self._device, non_blocking=True)

        try:
            # Leaving a stream sets the device from before, which would open a context on GPU 0.
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                moved = self._map(batch, copy_over)
        finally:
            done = self._stream.record_event()
            self._copying.append((done, sources))  # holds the slot until the copy has read it
        return lambda: self._finish(moved, done)

    def _finish(self, batch: Any, done: torch.cuda.Event) -> Any:
        # Waiting any earlier would make the previous training step wait for this copy too.
        training = torch.cuda.current_stream(self._device)
        training.wait_event(done)

        def hand_over(tensor: torch.Tensor) -> torch.Tensor:
            if not _can_change_streams(tensor):
                return tensor.to(self._device)
            for part in sparse_parts(tensor) if tensor.is_sparse else (tensor,):
                part.record_stream(training)
            return tensor

        batch = self._map(batch, hand_over)
        # Out of the pinned slot, which a worker could refill while the trainer's own copy is queued.
        for key in self._kept:
            batch[key] = map_tensors(batch[key], torch.clone)
        return batch

    def close(self) -> None:
        self._stream.synchronize()
        self._copying.clear()
        for slot in list(self._pinned):
            self._unpin(slot)

    def _unpin(self, slot: SlotReader) -> None:
        if (memory := self._pinned.pop(slot, None)) is None:
            return
        self._stream.synchronize()
        if error := self._call("cudaHostUnregister", _address(memory)):
            _never_unmapped.append(memory)
            warnings.warn(
                f"CUDA cannot unpin a batch's memory ({error}), so it stays in use until the process "
                "ends. Look for an earlier CUDA error, with CUDA_LAUNCH_BLOCKING=1.",
                stacklevel=1,
            )

    def _call(self, function: str, *arguments: int) -> str | None:
        """Call CUDA's runtime on this device. Return the error, if there is one."""
        runtime = torch.cuda.cudart()
        with torch.cuda.device(self._device):
            status = getattr(runtime, function)(*arguments)
            if not int(status):
                return None
            # CUDA keeps the error until it is read, and PyTorch reads it only after launching a
            # kernel. Launch one here, or the trainer's next kernel would raise this error.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._device)
        return str(runtime.cudaGetErrorString(status))


def _default_gpu() -> int:
    """Return the GPU that "cuda" stands for. Launchers leave the current one at 0 on every rank."""
    current, own = torch.cuda.current_device(), system.local_rank()
    if current or not 0 < own < torch.cuda.device_count():
        return current
    if torch.cuda.memory_allocated(own) >= torch.cuda.memory_allocated(current):
        return own
    warnings.warn(
        f"device='cuda' is GPU 0 on local rank {own} too, because this process keeps its tensors "
        f"there. Call torch.cuda.set_device({own}) before moving the model or, if the ranks are "
        "meant to share a GPU, pass device='cuda:0'.",
        stacklevel=1,
    )
    return current


def _can_change_streams(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor's memory can be marked as in use on another stream."""
    return not tensor.is_nested and tensor.layout in (torch.strided, torch.sparse_coo)


def _address(memory: mmap.mmap) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data
