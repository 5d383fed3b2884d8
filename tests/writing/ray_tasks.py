"""What Ray's workers run. They import this module by its name."""

import os
import signal
import time
from unittest import mock

from shardpipe.errors import DataError


def read_elsewhere(read, scratch, payload):
    """Read as on another machine, where the scratch file cannot be opened."""
    with mock.patch.object(type(scratch), "open", side_effect=AssertionError):
        return read(payload)


def read_or_die_once(read, fatal, mark, payload):
    if payload[0] == fatal and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return read(payload)


def fail(log):
    with log.open("a") as file:
        file.write("tried\n")
    raise DataError("A bad sample.")


def wait_for_good(mark):
    mark.write_text(str(os.getpid()))
    time.sleep(600)
