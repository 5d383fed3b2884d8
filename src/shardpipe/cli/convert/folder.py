"""`shardpipe convert folder`."""

from typing import Annotated, Literal

import typer

from shardpipe.cli.convert.job import ClassList, Job, Splits, fixed_classes, split_names
from shardpipe.errors import DataError


def folder(
    job: Job,
    src: Annotated[str, typer.Argument(metavar="DIR", help="A folder of images or recordings.")],
    media: Annotated[
        Literal["image", "audio"] | None,
        typer.Option(case_sensitive=False, help="Take these files, whatever else DIR holds."),
    ] = None,
    classes: ClassList = None,
    splits: Splits = None,
) -> None:
    """Convert images or recordings in class folders, or beside .txt and .json files.

    Folders such as DIR/train and DIR/val become OUT/train and OUT/val, with one numbering.

    \b
    Example:
      shardpipe convert folder imagenet/ shards/ --shuffle 0 --max-side 512
    """
    from shardpipe.sources.media.folder import folder_sources
    from shardpipe.sources.recognise import recognise
    from shardpipe.storage import locate

    place = locate(src)
    if not media and (found := recognise(place)) and found[0] not in ("pickle", "shards"):
        raise DataError(
            f"{place} has annotations that `convert folder` would leave out. To take just its files, "
            "pass --media image or --media audio."
        )
    sources = folder_sources(
        place,
        wanted=split_names(splits),
        kind=media,
        classes=fixed_classes(classes),
    )
    job.run_all(sources)
