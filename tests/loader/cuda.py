"""A stand-in for CUDA's streams, events and pinned memory, on CPU tensors.

Copies run as late as CUDA may run them: only when something waits for them. Until then the result
holds rubbish, and a pinned source is neither read nor kept alive.
"""

import contextlib
import ctypes
import types
from collections import deque

import torch


class Stream:
    def __init__(self, device):
        self.device = device
        self.queued = deque()
        self.finished = 0

    def record_event(self):
        count = self.finished + len(self.queued)
        return types.SimpleNamespace(stream=self, count=count, query=lambda: self.finished >= count)

    def wait_event(self, event):
        while not event.query():
            event.stream.queued.popleft()()
            event.stream.finished += 1

    def synchronize(self):
        self.wait_event(self.record_event())


class Cuda:
    """Replaces the parts of `torch.cuda` that a Loader uses."""

    def __init__(self, monkeypatch):
        self.current, self.allocated = 0, [0, 0, 0, 0]
        self.failing = set()  # the runtime's functions that return an error
        self.last_error = 0
        self.contexts = set()  # the devices that were set, which opens a context on each
        self.pinned = {}  # address: size and device
        self.copies = []  # every result of a copy, which has `gpu`, `from_pinned` and `used_on`
        self.training = self._stream = Stream(None)
        self._to, self._ones = torch.Tensor.to, torch.ones
        for name, value in {
            "is_available": lambda: True,
            "device_count": lambda: len(self.allocated),
            "current_device": lambda: self.current,
            "memory_allocated": lambda device: self.allocated[device],
            "current_stream": lambda device: self._stream,
            "Stream": Stream,
            "stream": self._on_stream,
            "device": lambda device: self._with("current", device.index),
            "cudart": lambda: self,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch, "ones", self._launch)
        monkeypatch.setattr(torch.Tensor, "to", lambda *given, **named: self._copy(*given, **named))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, on: t.used_on.append(on))

    def cudaHostRegister(self, address, size, flags):
        if "register" in self.failing or address in self.pinned:
            return self._fail()
        self.pinned[address] = size, self.current
        return 0

    def cudaHostUnregister(self, address):
        if "unregister" in self.failing or self.pinned[address][1] != self.current:
            return self._fail()
        del self.pinned[address]
        return 0

    def cudaGetErrorString(self, status):
        return "out of memory"

    def _fail(self):
        self.last_error = 2
        return self.last_error

    def _launch(self, *shape, device=None, **options):
        """After a launch, PyTorch raises what `cudaGetLastError` returns, which clears it."""
        if device is not None and self.last_error:
            self.last_error = 0
            raise RuntimeError("CUDA error: out of memory")
        return self._ones(*shape, **options)

    @contextlib.contextmanager
    def _on_stream(self, stream):
        """PyTorch sets the stream's device on entering, and the earlier device on leaving."""
        self.contexts |= {stream.device.index, self.current}
        with self._with("_stream", stream):
            yield

    @contextlib.contextmanager
    def _with(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def _copy(self, tensor, *given, non_blocking=False, **named):
        if not (given and isinstance(given[0], torch.device) and given[0].type == "cuda"):
            return self._to(tensor, *given, non_blocking=non_blocking, **named)
        address, size = tensor.data_ptr(), tensor.nbytes
        result = torch.full_like(tensor, 77)
        result.gpu, result.used_on = given[0].index, []
        result.from_pinned = any(0 <= address - at < n for at, (n, _) in self.pinned.items())
        source = address if result.from_pinned else ctypes.string_at(address, size)
        self._stream.queued.append(lambda: ctypes.memmove(result.data_ptr(), source, size))
        if not non_blocking:
            self._stream.synchronize()
        self.copies.append(result)
        return result
