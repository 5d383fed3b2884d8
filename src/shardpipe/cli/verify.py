"""`shardpipe verify`."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from shardpipe.cli.common import WorkerCount, byte_amount, plural
from shardpipe.cli.report import AsJson, Datasets, IndexFolder, Version, print_json, print_lines
from shardpipe.progress import progress

if TYPE_CHECKING:
    from shardpipe.inspection.verification import Verdict


def verify(
    datasets: Datasets,
    index: IndexFolder = None,
    decode: Annotated[bool, typer.Option("--decode", help="Also decode every field.")] = False,
    workers: WorkerCount = None,
    version: Version = None,
    as_json: AsJson = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print only damage and errors.")] = False,
) -> None:
    """Check every checksum and tar header. List the damage, and exit with 1 if there is any.

    \b
    Example:
      shardpipe verify s3://corpus/train --decode
    """
    from shardpipe.inspection import verification

    bar = functools.partial(progress, quiet=quiet)
    verdict = verification.verify(
        datasets, index, version, decode=decode, workers=workers, progress=bar
    )
    if as_json:
        print_json(verdict)
    elif not (quiet and verdict.ok):
        print_lines(_lines(verdict))
    if not verdict.ok:
        raise typer.Exit(1)


def _lines(verdict: "Verdict") -> Iterator[str]:
    for file in verdict.damaged:
        yield f"{file.file}: {file.cause}"
        yield from (f"  sample {sample.key!r}: {sample.cause}" for sample in file.samples)
    checked = (
        f"Checked{' and decoded' if verdict.decoded else ''} {plural(verdict.samples, 'sample')}, "
        f"{byte_amount(verdict.bytes)} in {plural(verdict.shards, 'shard')}"
    )
    if verdict.ok:
        yield f"{checked}: no damage."
    else:
        yield (
            f"{checked}: damage in {plural(len(verdict.damaged), 'file')}. Copy what is listed "
            "again, or convert the source again."
        )
