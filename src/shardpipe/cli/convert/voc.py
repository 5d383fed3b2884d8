"""`shardpipe convert voc`."""

from typing import Annotated

import typer

from shardpipe.cli.convert.job import (
    ClassList,
    ExifOption,
    Job,
    Out,
    fixed_classes,
    frame_of,
    split_names,
)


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
    classes: ClassList = None,
    exif: ExifOption = None,
) -> None:
    """Convert Pascal VOC, or a set in its layout, to one dataset per split: OUT/FOLDER-SPLIT.

    \b
    Example:
      shardpipe convert voc VOCdevkit/ shards/ --splits trainval,VOC2007-test
    """
    from shardpipe.sources.voc import voc_sources
    from shardpipe.storage import locate

    sources = voc_sources(
        locate(src), split_names(splits), job.workers, fixed_classes(classes), frame_of(exif)
    )
    job.run_all(sources, locate(out))
