"""`shardpipe demo`."""

import contextlib
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from shardpipe.cli.common import say
from shardpipe.cli.convert.job import Job
from shardpipe.cli.convert.librispeech import librispeech


def demo(
    dir: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]",
            file_okay=False,
            help="Where to keep the corpus and its shards.  [default: a temporary folder]",
        ),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="SRC", help="Use this LibriSpeech tree in place of made-up tones."),
    ] = None,
) -> None:
    """Make a small corpus, convert it, and train a tiny speech recogniser from the shards.

    \b
    Example:
      shardpipe demo
    """
    from shardpipe.demo.corpus import make_corpus

    with contextlib.ExitStack() as stack:
        folder = dir or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardpipe-")))
        if source is None:
            source = str(folder / "tones")
            say(f"Making a corpus in LibriSpeech's layout, with a tone for each letter: {source}")
            make_corpus(Path(source))
        say(f"Converting {source}")
        job = Job(shard_size="4MB")
        librispeech(job, source, str(folder / "shards"))

        say("Training a tiny CTC model on log-mel features")
        from shardpipe.demo.train import train

        train([str(each) for each in job.written])
