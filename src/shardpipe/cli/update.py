"""`shardpipe update`."""

from typing import Annotated

from shardpipe.cli.common import WorkerCount, argument, flag, option, spaced_names
from shardpipe.cli.convert.job import Engine, Job, Quiet, TrustPickle
from shardpipe.cli.report import IndexFolder
from shardpipe.errors import UsageError
from shardpipe.progress import progress


def update(
    dataset: Annotated[str, argument("DATASET", "The dataset's folder or URL.")],
    rows: Annotated[
        list[str] | None, argument("[TABLE]...", "Parquet, CSV or JSON Lines with a `key` column.")
    ] = None,
    transform: Annotated[
        str | None, option("MODULE:NAME", "Store the fields that this adds or changes.")
    ] = None,
    delete: Annotated[str | None, option("TABLE", "Delete the samples with these keys.")] = None,
    delete_where: Annotated[
        str | None, option("COLUMN=VALUE", "Delete the samples with this value in the index.")
    ] = None,
    erase: Annotated[
        bool,
        flag("--erase", "Remove deleted samples from the files. Earlier versions stop opening."),
    ] = False,
    keep_bytes: Annotated[
        bool,
        flag("--keep-bytes", "Leave deleted samples in the shards, where tar readers see them."),
    ] = False,
    fields: Annotated[
        str | None,
        option("A,B", "Give --transform only these fields, separated by commas or spaces."),
    ] = None,
    trust_pickle: TrustPickle = False,
    index: IndexFolder = None,
    shard_size: Annotated[str, option("SIZE", "About how much input each task reads.")] = "256MB",
    workers: WorkerCount = None,
    engine: Engine = "local",
    part: Annotated[
        str | None,
        option("I/N", "Compute only part I of N, counted from 0. The last to finish commits."),
    ] = None,
    max_errors: Annotated[
        int, option("N", "Leave up to N damaged samples as they are.", min=0)
    ] = 0,
    quiet: Quiet = False,
) -> None:
    """Add or replace fields, or delete samples, as a new version.

    Give one of tables, --transform, --delete and --delete-where. Only --erase rewrites shards. An
    empty cell of a CSV keeps the old value. If --transform is interrupted, run it again.

    \b
    Example:
      shardpipe update corpus fixes.parquet
    """
    from shardpipe.reading.opening import folder_of
    from shardpipe.storage import locate
    from shardpipe.writing import deleting
    from shardpipe.writing.update import Changer

    if sum(map(bool, (rows, transform, delete, delete_where))) != 1:
        raise UsageError(
            "Give one of a table, --transform, --delete and --delete-where. Each makes a version."
        )
    if erase + keep_bytes != bool(delete or delete_where):
        raise UsageError(
            "A deletion, and nothing else, needs one of --erase, which removes the samples' bytes and "
            "ends the earlier versions, and --keep-bytes, which leaves them for other tar readers."
        )
    if not transform and (fields or part):
        raise UsageError("--fields and --part go with --transform. Leave them out.")
    job = Job(dataset, shard_size, workers, engine, part, max_errors, quiet=quiet)
    folder = job.out
    if delete or delete_where:
        places = folder_of(locate(index or dataset)), folder_of(folder)
        job.report(deleting.delete(*places, keys=delete, where=delete_where, erase=erase), folder)
        return
    with progress(folder.name, None, quiet=quiet) as advance:
        changer = Changer(folder, locate(index) if index else None, job.settings, advance)
        if transform:
            from shardpipe.writing.transform import OfflineTransform  # imports torch

            function = OfflineTransform(transform, trust_pickle=trust_pickle)
            summary = changer.compute(function, set(spaced_names(fields)))
        else:
            summary = changer.update(rows)
    job.report(summary, folder)
