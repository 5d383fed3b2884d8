"""The command line in this process, for fixtures of any scope and for reading stdout."""

import contextlib
import io
import sys
from unittest import mock

import pytest

from shardpipe.cli import main


def run(*arguments, status=0):
    """Run a command in this process, and return its stdout and stderr."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["shardpipe", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    assert ending.value.code == status, out.getvalue() + err.getvalue()
    return out.getvalue(), err.getvalue()
