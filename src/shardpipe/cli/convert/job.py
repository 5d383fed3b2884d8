"""The options, progress and closing summary that every `convert` command has."""

import enum
import functools
import inspect
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardpipe.cli.common import byte_amount, length_amount, plural, progress, say
from shardpipe.errors import DataError, UsageError

if TYPE_CHECKING:
    from shardpipe.convert.conversion import Summary
    from shardpipe.sources.source import Progress, Source, Workers
    from shardpipe.storage import Location

Out = Annotated[str, typer.Argument(metavar="OUT", help="Folder or URL to write to.")]


class Engine(enum.StrEnum):
    LOCAL = "local"
    RAY = "ray"


class Job:
    """One run of a `convert` command. Its arguments are the shared options."""

    def __init__(
        self,
        shard_size: Annotated[
            str, typer.Option(metavar="SIZE", help="About how large each shard is.")
        ] = "256MB",
        workers: Annotated[
            int | None,
            typer.Option(
                min=1, metavar="N", help="Processes, or Ray tasks.  [default: one per core]"
            ),
        ] = None,
        engine: Annotated[
            Engine,
            typer.Option(case_sensitive=False, help="Work here, or on a running Ray cluster."),
        ] = Engine.LOCAL,
        part: Annotated[
            str | None,
            typer.Option(
                metavar="I/N",
                help="Write only part I of N, counted from 0. The last to finish commits.",
            ),
        ] = None,
        max_errors: Annotated[
            int, typer.Option(min=0, metavar="N", help="Skip and list up to N bad samples.")
        ] = 0,
        overwrite: Annotated[
            bool, typer.Option("--overwrite", help="Replace a dataset that OUT already holds.")
        ] = False,
        quiet: Annotated[
            bool, typer.Option("--quiet", help="Print only errors and skipped samples.")
        ] = False,
    ) -> None:
        from shardpipe.convert.conversion import Settings
        from shardpipe.convert.engines import LocalWorkers
        from shardpipe.storage.sizes import parse_size

        self._quiet = quiet
        self.progress: Progress = functools.partial(progress, quiet=quiet)
        self.written: list[Location] = []
        shard_bytes, share = parse_size(shard_size, "--shard-size"), _parse_part(part)
        self.workers: Workers = LocalWorkers(workers)
        if on_ray := engine == Engine.RAY:
            from shardpipe.convert.ray_engine import RayWorkers

            self.workers = RayWorkers(workers)
        self.settings = Settings(shard_bytes, self.workers, max_errors, overwrite, share, on_ray)
        self._started = time.monotonic()

    def run_all(self, sources: "dict[str, Source]", out: "Location") -> None:
        """Convert each source into a folder of its name, unless listing any found it to be bad."""
        from shardpipe.convert.packing import skip

        for source in sources.values():
            skipped: list[str] = []
            for piece in source.pieces:
                if isinstance(piece, DataError):
                    skip(piece, skipped, self.settings.max_errors)
        for name, source in sources.items():
            self.run(source, out / name)

    def run(self, source: "Source", out: "Location") -> None:
        """Convert one source, and say how it went."""
        from shardpipe.convert.conversion import convert
        from shardpipe.sources.source import Piece

        total = source.total_bytes
        if isinstance(source.pieces, list):
            total = sum(piece.size for piece in source.pieces if isinstance(piece, Piece))
        with self.progress(out.name, total) as advance:
            summary = convert(source, out, self.settings, advance)
        self.written.append(out)
        for message in summary.skipped:
            say(f"Skipped: {message}")
        if not self._quiet:
            say(_report(summary, out, time.monotonic() - self._started, self.settings.part[1]))
        self._started = time.monotonic()


def converter(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a function whose first argument is a `Job` into a command with the shared options."""
    shared = inspect.signature(Job).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        from shardpipe.storage import locate

        # Said first, since reading the source may take long, or fail for the same mistake.
        if (out := locate(arguments["out"])).path is not None and out.stat() is not None:
            raise DataError(
                f"{out} is a file. Give a folder for the dataset: the source comes first, and OUT "
                "last."
            )
        command(Job(**{name: arguments.pop(name) for name in shared}), **arguments)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared.values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _parse_part(text: str | None) -> tuple[int, int]:
    if text is None:
        return 0, 1
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(
            f"--part {text!r} is not I/N with I from 0 to N - 1. Four parts are 0/4, 1/4, 2/4 and 3/4."
        )
    return int(match[1]), int(match[2])


def _report(summary: "Summary", out: "Location", seconds: float, parts: int) -> str:
    manifest = summary.manifest
    if manifest is None:
        lines = [
            f"{out}: this part is done. Other parts still have to write "
            f"{plural(summary.missing_shards, 'shard')}, from the same source and options."
        ]
    elif summary.unchanged and parts > 1:  # the other parts' shards were not compared
        lines = [f"{out}: the dataset is finished, and this part's shards are already there"]
    else:
        facts = [plural(manifest.samples, "sample")]
        if manifest.items:
            facts.append(plural(sum(part.rows for part in manifest.items.parts), "segment"))
        if manifest.length:
            total = sum(shard.total_length or 0 for shard in manifest.shards)
            facts.append(length_amount(total, manifest.length.unit))
        size = byte_amount(sum(shard.bytes for shard in manifest.shards))
        facts.append(f"{size} in {plural(len(manifest.shards), 'shard')}")
        outcome = "already there" if summary.unchanged else f"written in {seconds:.1f} s"
        lines = [f"{out}: {', '.join(facts)}, {outcome}"]
    counts = {
        "of those, there now from another source or other options": summary.foreign_shards,
        "shards kept from an earlier run": summary.kept_shards,
        "shards written again because the source or options changed": summary.redone_shards,
        "bad samples skipped": len(summary.skipped),
        **summary.notes,
    }
    lines += [f"  {what}: {count:,}" for what, count in counts.items() if count]
    return "\n".join(lines)
