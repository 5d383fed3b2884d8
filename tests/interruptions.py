"""Kill a process, or do something else, just before one of its storage operations."""

import itertools
import os

import pytest

from shardpipe.storage.local import LocalLocation
from shardpipe.storage.remote import RemoteLocation

STEPS = ("stat", "files", "read", "create", "copy", "move", "delete", "write_new")
WRITES = ("create", "copy", "move", "delete", "write_new")


def before_step(patch, number, action, steps=STEPS):
    """Act once, just before that storage operation. The list that is returned tells if it came."""
    counter, reached = itertools.count(), []

    def watched(method):
        def step(*arguments, **options):
            if next(counter) == number:
                reached.append(True)
                action()
            return method(*arguments, **options)

        return step

    for kind, name in itertools.product((LocalLocation, RemoteLocation), steps):
        patch.setattr(kind, name, watched(getattr(kind, name)))
    # The moment at which a file is whole, but still has its temporary name.
    patch.setattr(os, "fsync", watched(int))
    return reached


def killed_at(number, work):
    """Do the work in a child that gets SIGKILL before that write. Tell whether it got so far."""
    if not (child := os.fork()):
        status = 1
        try:
            before_step(pytest.MonkeyPatch(), number, lambda: os.kill(os.getpid(), 9), WRITES)
            work()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -9)
    return bool(status)
