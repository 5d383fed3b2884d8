"""`shardpipe convert coco`, `voc` and `yolo`."""

from typing import Annotated, Literal

import typer

from shardpipe.cli.convert.job import ClassList, Job, Splits, fixed_classes, split_names

Exif = Annotated[
    Literal["stored", "upright"] | None,
    typer.Option(
        case_sensitive=False,
        help="Which way up photos were annotated.  [default: as stated sizes show, else upright]",
    ),
]


def coco(
    job: Job,
    annotations: Annotated[
        str, typer.Argument(metavar="ANNOTATIONS", help="A JSON file in COCO's format.")
    ],
    images: Annotated[
        str, typer.Option(metavar="DIR", help="The folder or URL that file_name is relative to.")
    ],
    classes: ClassList = None,
    exif: Exif = None,
) -> None:
    """Convert images with COCO annotations, keeping every image and box.

    \b
    Example:
      shardpipe convert coco annotations/instances_val2017.json shards/val --images val2017/
    """
    from shardpipe.sources.coco import coco_source
    from shardpipe.storage import locate

    job.run(
        coco_source(locate(annotations), locate(images), fixed_classes(classes), exif or "stated"),
    )


def voc(
    job: Job,
    src: Annotated[
        str,
        typer.Argument(
            metavar="SRC", help="VOCdevkit, its parent, one year's folder, or a set in that layout."
        ),
    ],
    splits: Annotated[
        str | None,
        typer.Option(
            metavar="A,B", help="Such as trainval or VOC2007-test.  [default: all in SRC]"
        ),
    ] = None,
    classes: ClassList = None,
    exif: Exif = None,
) -> None:
    """Convert Pascal VOC, or a set in its layout, to one dataset per split: OUT/FOLDER-SPLIT.

    \b
    Example:
      shardpipe convert voc VOCdevkit/ shards/ --splits trainval,VOC2007-test
    """
    from shardpipe.sources.voc import voc_sources
    from shardpipe.storage import locate

    sources = voc_sources(
        locate(src), split_names(splits), job.workers, fixed_classes(classes), exif or "stated"
    )
    job.run_all(sources)


def yolo(
    job: Job,
    src: Annotated[
        str, typer.Argument(metavar="DATA.yaml", help="The file that names the classes and splits.")
    ],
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
    job.run_all(sources)
