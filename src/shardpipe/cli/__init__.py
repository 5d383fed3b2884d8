"""The command line. Commands import their work only when they run, so `--help` is quick."""

import logging
import sys
from typing import Annotated

import typer

import shardpipe
from shardpipe.cli.bench import bench
from shardpipe.cli.common import new_app
from shardpipe.cli.convert import app as convert
from shardpipe.cli.demo import demo
from shardpipe.cli.index import index
from shardpipe.cli.info import info
from shardpipe.cli.preview import preview
from shardpipe.cli.update import update
from shardpipe.cli.verify import verify
from shardpipe.errors import ShardpipeError, UsageError

app = new_app(
    """Pack training data into WebDataset tar shards that stream into PyTorch.

    \b
    Example:
      shardpipe convert librispeech LibriSpeech/ shards/
    """
)
app.add_typer(convert, name="convert")
app.command()(index)
app.command()(update)
app.command()(info)
app.command()(verify)
app.command()(bench)
app.command()(preview)
app.command()(demo)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"shardpipe {shardpipe.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Take the options that come before a command."""


def main() -> None:
    """Run a command. Exit with 1 for bad data or I/O, and with 2 for bad usage."""
    logging.basicConfig(format="%(message)s")
    try:
        app(prog_name="shardpipe")
    except (ShardpipeError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
