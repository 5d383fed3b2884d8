"""A progress bar for the terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(
    label: str, total: int | None, *, quiet: bool = False, in_bytes: bool = True
) -> Iterator[Callable[[int], object]]:
    """Show a bar if stderr is a terminal, and yield a function that advances it."""
    if quiet or not sys.stderr.isatty():
        yield int
        return
    from rich import console
    from rich import progress as bars

    amounts = [bars.DownloadColumn(), bars.TransferSpeedColumn()]
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        *(amounts if in_bytes else [bars.MofNCompleteColumn()]),
        bars.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)
