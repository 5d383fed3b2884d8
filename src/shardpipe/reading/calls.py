"""Run users' functions one at a time with seeded generators, and restore the caller's afterwards.

torch is seeded where it has been imported, which a conversion may never need to do.
"""

import contextlib
import functools
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import Token
from typing import Any

import numpy as np

from shardpipe.errors import ShardpipeError, Skip, TransformError, UndecodableError, UsageError
from shardpipe.reading.sample import CURRENT, Context

_LOCKED_SECONDS = 5
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class Home:
    """The thread that made a stream or loader. Like the main thread, it counts as the trainer's."""

    def __init__(self) -> None:
        self._process, self._thread = os.getpid(), threading.get_ident()

    @property
    def is_here(self) -> bool:
        """Whether this thread may seed the global generators, which all threads share."""
        homes = self._thread, threading.main_thread().ident
        return threading.get_ident() in homes or self._process != os.getpid()


def is_in_background() -> bool:
    """Tell whether seeding the global generators here would do so under the main thread's feet."""
    return threading.current_thread() is not threading.main_thread()


@functools.cache
def free_generators(process: int) -> None:
    """Make the generators usable in a worker that was forked while another thread was drawing."""
    # A new generator has a lock of its own.
    np.random.set_bit_generator(np.random.MT19937())  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):  # whose generator cannot be replaced
        (trial := threading.Thread(target=torch.rand, args=[1], daemon=True)).start()
        trial.join(_LOCKED_SECONDS)
        if trial.is_alive():
            raise UsageError(
                "Another thread was drawing from torch's generator as a worker started, so `read` "
                "cannot be seeded. Call write() from the main thread, or from a process of its own."
            )


def is_users(function: object) -> bool:
    """Tell whether a function may draw from the global generators; built-in ones do not."""
    # Not by its own `__module__`, which `functools.wraps` copies from a built-in.
    own = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    return not own.startswith("shardpipe.") or getattr(function, "runs_users_code", False)


def call(
    function: Callable[[Any], Any],
    argument: Any,
    context: Context,
    *,
    seed: bool,
    describe: Callable[[], str],
    on_sample: bool = False,
) -> Any:
    """Call a function under a context; `describe` names its input if it raises.

    A function `on_sample` may also raise `Skip` and `UndecodableError`, which are passed on.
    """
    token = _enter(context, seed)
    try:
        return function(argument)
    except (Skip, UndecodableError) as error:
        if on_sample:
            raise
        raise TransformError(
            f"{describe()}: it raised {type(error).__name__}, but only single samples can be left "
            "out. Raise it in a transform or a decoder."
        ) from error
    except ShardpipeError as error:
        raise type(error)(f"{describe()}: {error}") from error
    except Exception as error:
        raise TransformError(f"{describe()}: {type(error).__name__}: {error}") from error
    finally:
        CURRENT.reset(token)


@contextlib.contextmanager
def entered(context: Context) -> Iterator[None]:
    """Seed the generators, and make a context the current one for a block."""
    token = _enter(context, seed=True)
    try:
        yield
    finally:
        CURRENT.reset(token)


def _enter(context: Context, seed: bool) -> Token[Context | None]:
    if seed:
        random.seed(context.seed)
        np.random.seed(context.seed >> 32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(context.seed)  # torch.manual_seed is 25 x slower
    return CURRENT.set(context)


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Lock this process's global random generators, and restore their states afterwards."""
    with _lock:
        rewind = mark_generators()
        try:
            yield
        finally:
            rewind()


def mark_generators() -> Callable[[], None]:
    """Return a function that puts the global random generators back as they are now."""
    torch: Any = sys.modules.get("torch")
    own = torch.default_generator.get_state().numpy() if torch else None
    python, numpy = random.getstate(), np.random.get_state()

    def rewind() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        if own is not None:
            torch.default_generator.set_state(torch.from_numpy(own))

    return rewind


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Compute as a worker does: the number of threads can change a sum's last bits."""
    torch: Any = sys.modules.get("torch")
    threads = torch.get_num_threads() if torch else 1
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
