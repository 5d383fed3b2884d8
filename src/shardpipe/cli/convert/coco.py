"""`shardpipe convert coco`."""

from typing import Annotated

import typer

from shardpipe.cli.convert.job import ClassList, ExifOption, Job, Out, fixed_classes, frame_of


def coco(
    job: Job,
    annotations: Annotated[
        str, typer.Argument(metavar="ANNOTATIONS", help="A JSON file in COCO's format.")
    ],
    out: Out,
    images: Annotated[
        str, typer.Option(metavar="DIR", help="The folder or URL that file_name is relative to.")
    ],
    classes: ClassList = None,
    exif: ExifOption = None,
) -> None:
    """Convert images with COCO annotations, keeping every image and box.

    \b
    Example:
      shardpipe convert coco annotations/instances_val2017.json shards/val --images val2017/
    """
    from shardpipe.sources.coco import coco_source
    from shardpipe.storage import locate

    job.run(
        coco_source(locate(annotations), locate(images), fixed_classes(classes), frame_of(exif)),
        locate(out),
    )
