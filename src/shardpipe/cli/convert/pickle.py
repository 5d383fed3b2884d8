"""`shardpipe convert pickle`."""

import dataclasses
from typing import Annotated

import typer

from shardpipe.cli.convert.job import Job
from shardpipe.errors import DataError, UsageError


def pickle(
    job: Job,
    src: Annotated[
        str,
        typer.Argument(
            metavar="SRC",
            help="A pickle, a torch.save file, or a folder of them (.pkl .pickle .pk .p .pt .pth).",
        ),
    ],
    index: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="JSON pairs of name and start; each becomes a sample."),
    ] = None,
    segment_size: Annotated[
        int | None,
        typer.Option(
            min=1, max=1 << 31, metavar="N", help="How many frames each pair's segment has."
        ),
    ] = None,
    attr: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A pickle with the mean and standard deviation to keep."),
    ] = None,
    trust_pickle: Annotated[
        bool, typer.Option("--trust-pickle", help="Let the files run any code as they load.")
    ] = False,
) -> None:
    """Convert dicts or lists of arrays, tensors or records.

    \b
    Example:
      shardpipe convert pickle train.pkl shards/train --index pairs.json --segment-size 128
    """
    from shardpipe.sources.pickles import pickle_source
    from shardpipe.storage import locate
    from shardpipe.writing.engines import LocalWorkers

    if (index is None) != (segment_size is None):
        raise UsageError(
            "--index and --segment-size go together. Pass both, or neither and crop while training."
        )
    if index is not None and locate(index).stat() is None:  # said before a long load
        raise DataError(f"--index {locate(index)} is not a file. Check the path.")
    source = pickle_source(
        locate(src),
        index=(locate(index), segment_size) if index is not None and segment_size else None,
        attr=None if attr is None else locate(attr),
        trust=trust_pickle,
        max_errors=job.settings.max_errors,
    )
    if isinstance(job.workers, LocalWorkers):
        # The arrays are in this process, and sending them to another costs more than writing them.
        job.settings = dataclasses.replace(job.settings, workers=LocalWorkers(1))
    job.run(source)
