"""`shardpipe convert voc`."""

from typing import Annotated

import typer

from shardpipe.cli.convert.job import Job, Out
from shardpipe.errors import UsageError


def voc(
    job: Job,
    src: Annotated[
        str,
        typer.Argument(
            metavar="SRC", help="VOCdevkit, its parent, one year's folder, or a set in that layout."
        ),
    ],
    out: Out,
    splits: Annotated[
        str | None,
        typer.Option(
            metavar="A,B", help="Such as trainval or VOC2007-test.  [default: all in SRC]"
        ),
    ] = None,
) -> None:
    """Convert Pascal VOC, or a set in its layout, to one dataset per split: OUT/FOLDER-SPLIT.

    \b
    Example:
      shardpipe convert voc VOCdevkit/ shards/ --splits trainval,VOC2007-test
    """
    from shardpipe.sources.voc import voc_sources
    from shardpipe.storage import locate

    names = [name for each in (splits or "").split(",") if (name := each.strip())]
    if splits is not None and not names:
        raise UsageError("--splits is empty. Name one or more, such as trainval,test.")
    job.run_all(voc_sources(locate(src), names, job.workers), locate(out))
