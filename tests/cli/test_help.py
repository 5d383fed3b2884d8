"""What all commands promise of their help and of the reference."""

import re

import pytest
import typer

from shardpipe.cli import app
from tests.commands import run
from tests.project import command_section


def commands(command=None, path=()):
    command = command or typer.main.get_command(app)
    yield " ".join(path), command
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, (*path, name))


@pytest.mark.parametrize("name", dict(commands()))
def test_every_command_has_an_example_and_every_flag_is_in_the_reference(name):
    assert re.search(rf"Example:\n +shardpipe {name}", run(*name.split(), "--help")[0])
    text = command_section(name) + command_section(name.partition(" ")[0])
    flags = {flag for each in dict(commands())[name].params for flag in each.opts if flag[0] == "-"}
    assert [flag for flag in flags if not re.search(rf"[` ]{flag}[` ]", text)] == []
    assert (
        set(re.findall(r"^\| `(--[\w-]+)", command_section(name), re.MULTILINE)) <= flags
        or not flags
    )
