"""`shardpipe convert yolo`."""

from typing import Annotated

import typer

from shardpipe.cli.convert.job import ClassList, Job, Out, Splits, fixed_classes, split_names


def yolo(
    job: Job,
    src: Annotated[
        str, typer.Argument(metavar="DATA.yaml", help="The file that names the classes and splits.")
    ],
    out: Out,
    classes: ClassList = None,
    splits: Splits = None,
) -> None:
    """Convert a YOLO set to one dataset per split, OUT/SPLIT, with the fields of `convert coco`.

    \b
    Example:
      shardpipe convert yolo datasets/cars/data.yaml shards/
    """
    from shardpipe.sources.yolo import yolo_sources
    from shardpipe.storage import locate

    sources = yolo_sources(locate(src), split_names(splits), job.workers, fixed_classes(classes))
    job.run_all(sources, locate(out))
