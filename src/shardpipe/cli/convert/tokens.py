"""`shardpipe convert tokens`."""

import dataclasses
from collections import Counter
from typing import Annotated

import typer

from shardpipe.cli.common import comma_names
from shardpipe.cli.convert.job import Job


def tokens(
    job: Job,
    src: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC...",
            help="JSON Lines (compressed too), CSV, Parquet, Arrow or .bin files, or folders.",
        ),
    ],
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A tokenizer.json, or a model on the Hugging Face Hub."),
    ] = None,
    text_field: Annotated[
        str | None,
        typer.Option(
            metavar="FIELD", help="What to tokenize.  [default: tokens, text or messages]"
        ),
    ] = None,
    pad_id: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=1 << 62,
            metavar="ID",
            help="The id that batches and rows are padded with.  [default: the tokenizer's, or 0]",
        ),
    ] = None,
    dense: Annotated[
        bool,
        typer.Option(
            "--dense",
            help="Store many documents in each member, for language models. This is always on for "
            ".bin files.",
        ),
    ] = False,
    no_eos: Annotated[
        bool,
        typer.Option(
            "--no-eos",
            help="Add no end-of-text token under --dense, and do not split a flat .bin at one.",
        ),
    ] = False,
    fields: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="The fields to keep beside the ids, separated by commas.  [default: all; with "
            "--dense, all but the one that is tokenized]",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="The type of the ids in a flat .bin, such as uint16."),
    ] = None,
) -> None:
    """Convert records with input_ids, text or chats, and Megatron's or flat .bin files.

    \b
    Example:
      shardpipe convert tokens train.jsonl.gz shards/train --tokenizer bert-base-cased
      shardpipe convert tokens 'web/*.jsonl.zst' web --tokenizer openai-community/gpt2 --dense
    """
    from shardpipe.format.manifest import is_dense, readable_manifest
    from shardpipe.reading.opening import places
    from shardpipe.sources.tokenizer import Tokenizer
    from shardpipe.sources.tokens.files import token_splits
    from shardpipe.sources.tokens.records import Choices
    from shardpipe.sources.tokens.source import tokens_source

    notes: Counter[str] = Counter()
    loaded = Tokenizer.load(tokenizer) if tokenizer else None
    kept = None if fields is None else set(comma_names(fields))
    for split, files in token_splits(places(src), notes).items():
        folder = job.out / split if split else job.out
        choices = Choices(loaded, text_field, pad_id, dense, not no_eos, kept, dtype)
        if job.settings.append and (stored := readable_manifest(folder)):
            eos = choices.eos and stored.info.get("end_id", 0) is not None
            choices = dataclasses.replace(choices, dense=is_dense(stored.fields), eos=eos)
        source = tokens_source(files, choices, job.settings.shard_bytes, job.workers)
        source.notes += notes
        job.run(source, split)
