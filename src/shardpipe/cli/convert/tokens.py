"""`shardpipe convert tokens`."""

from collections import Counter
from typing import Annotated

import typer

from shardpipe.cli.convert.job import Job, Out


def tokens(
    job: Job,
    src: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC...",
            help="JSON Lines (compressed too), Parquet or Arrow files, or folders.",
        ),
    ],
    out: Out,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="A tokenizer.json, or a model on the Hub.")
    ] = None,
    text_field: Annotated[
        str | None,
        typer.Option(metavar="FIELD", help="What to tokenize.  [default: tokens or text]"),
    ] = None,
    pad_id: Annotated[
        int | None,
        typer.Option(min=0, max=1 << 62, metavar="ID", help="[default: the tokenizer's, or 0]"),
    ] = None,
) -> None:
    """Convert records with input_ids, or with text or token strings for --tokenizer.

    \b
    Example:
      shardpipe convert tokens train.jsonl.gz shards/train --tokenizer bert-base-cased
    """
    from shardpipe.dataset.opening import expand
    from shardpipe.sources.tokens import token_splits, tokens_source
    from shardpipe.storage import locate

    target = locate(out)
    notes: Counter[str] = Counter()
    loaded = job.tokenizer(tokenizer, target) if tokenizer else None
    for split, files in token_splits([locate(each) for each in expand(src)], notes).items():
        source = tokens_source(
            files,
            loaded,
            text_field=text_field,
            pad_id=pad_id,
            shard_bytes=job.settings.shard_bytes,
            workers=job.workers,
        )
        source.notes += notes
        job.run(source, target / split if split else target)
