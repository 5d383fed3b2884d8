"""`shardpipe convert shards`."""

from typing import Annotated

import typer

from shardpipe.cli.common import spaced_names
from shardpipe.cli.convert.job import Job, TrustPickle
from shardpipe.cli.report import IndexFolder
from shardpipe.errors import UsageError


def shards(
    job: Job,
    src: Annotated[
        str,
        typer.Argument(
            metavar="SRC",
            help="A dataset; tar files, plain or compressed, as a folder or pattern; or "
            "'pipe:COMMAND'.",
        ),
    ],
    transform: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:NAME",
            help="Store what this returns for each decoded sample: a sample, several, or none.",
        ),
    ] = None,
    fields: Annotated[
        str,
        typer.Option(
            metavar="A,B",
            show_default=False,
            help="Read only these fields, separated by commas or spaces.  [default: all]",
        ),
    ] = "",
    trust_pickle: TrustPickle = False,
    index: IndexFolder = None,
) -> None:
    """Rewrite tar shards or a dataset, as they are or through a transform.

    \b
    Example:
      shardpipe convert shards 'old/train-{000..146}.tar.gz' shards/train
    """
    from shardpipe.sources.shards import open_source
    from shardpipe.storage import locate

    function = None
    if transform is not None:
        from shardpipe.writing.transform import OfflineTransform  # imports torch

        function = OfflineTransform(transform, trust_pickle=trust_pickle)
    with open_source(
        src,
        job.out,
        job.workers,
        job.progress,
        shard_bytes=job.settings.shard_bytes,
        index=None if index is None else locate(index),
        fields=set(spaced_names(fields)),
        transform=function,
    ) as source:
        if source.facts.segments and job.settings.max_errors:
            raise UsageError(
                "Segments refer to samples by position, so none can be skipped. Leave out "
                "--max-errors."
            )
        job.run(source)
