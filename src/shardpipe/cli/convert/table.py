"""`shardpipe convert table`."""

from typing import Annotated, Any

import typer

from shardpipe.cli.convert.job import (
    Channel,
    ClassList,
    Job,
    Splits,
    fixed_classes,
    split_names,
)


def _column(what: str) -> Any:
    return typer.Option(metavar="COLUMN", help=what)


def table(
    job: Job,
    src: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC...", help="CSV, TSV, JSON Lines, Parquet or Arrow files, or their folders."
        ),
    ],
    audio: Annotated[str | None, _column("The column that names or holds the recordings.")] = None,
    image: Annotated[str | None, _column("The column that names or holds the images.")] = None,
    text: Annotated[str | None, _column("The column that becomes the field `text`.")] = None,
    key: Annotated[str | None, _column("The samples' keys.  [default: the file's path]")] = None,
    offset: Annotated[str | None, _column("Where each cut starts, in seconds.")] = None,
    duration: Annotated[str | None, _column("How long each cut is, in seconds.")] = None,
    end: Annotated[str | None, _column("Where each cut ends, in seconds.")] = None,
    label: Annotated[
        str | None, _column("The column that becomes the field `label`, numbered by --classes.")
    ] = None,
    root: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="Where relative paths start.  [default: the table's folder]"
        ),
    ] = None,
    quotes: Annotated[
        bool | None,
        typer.Option(
            help="Whether quotes enclose cells, or are text.  [default: as the file shows]",
            show_default=False,
        ),
    ] = None,
    channel: Channel = None,
    classes: ClassList = None,
    splits: Splits = None,
) -> None:
    """Convert a table whose rows name or hold recordings or images.

    Common Voice, NeMo manifests, and Hugging Face's Parquet and metadata.csv need no option. Other
    columns become fields. A source with splits becomes OUT/SPLIT.

    \b
    Example:
      shardpipe convert table cv-corpus/en shards/ --splits train,dev
    """
    from shardpipe.reading.opening import places
    from shardpipe.sources.media.columns import Named
    from shardpipe.sources.media.table import table_sources
    from shardpipe.storage import locate

    sources = table_sources(
        places(src),
        Named(audio, image, text, key, offset, duration, end, label),
        wanted=split_names(splits),
        root=locate(root) if root else None,
        quotes=quotes,
        channel=channel,
        classes=fixed_classes(classes),
        shard_bytes=job.settings.shard_bytes,
    )
    job.run_all(sources)
