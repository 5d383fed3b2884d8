"""`shardpipe convert keyphrase`."""

from typing import Annotated, Literal

import typer

from shardpipe.cli.convert.job import Job
from shardpipe.extras import require


def keyphrase(
    job: Job,
    src: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC...",
            help="Raw OpenKP or KP20k files, or BERT-KPE's pre-tokenization or cached ones.",
        ),
    ],
    tokenizer: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="A tokenizer.json, or a model on the Hugging Face Hub such as "
            "google-bert/bert-base-cased.",
        ),
    ],
    model_class: Annotated[
        Literal["bert2span", "bert2tag", "bert2chunk", "bert2rank", "bert2joint"],
        typer.Option(case_sensitive=False, help="The BERT-KPE model that the features are for."),
    ],
    mode: Annotated[
        Literal["train", "dev", "eval"] | None,
        typer.Option(
            case_sensitive=False,
            help="Only train has labels.  [default: what a cached file's name says, or train]",
        ),
    ] = None,
    max_token: Annotated[
        int,
        typer.Option(
            min=1,
            max=32768,
            metavar="N",
            help="Cut documents after N tokens, not counting the two special ones.",
        ),
    ] = 510,
    max_phrase_words: Annotated[
        int, typer.Option(min=1, max=32, metavar="N", help="The longest candidate phrase.")
    ] = 5,
    dataset: Annotated[
        Literal["openkp", "kp20k"] | None,
        typer.Option(
            case_sensitive=False,
            help="In kp20k, candidates with the same Porter stems are one phrase.  [default: what a "
            "raw record or a cached file's name shows; otherwise kp20k if `url` is a number]",
        ),
    ] = None,
) -> None:
    """Convert keyphrase documents to the features of a BERT-KPE model.

    \b
    Example:
      shardpipe convert keyphrase OpenKPTrain.jsonl shards/train \\
          --tokenizer bert-base-cased --model-class bert2joint
    """
    from shardpipe.reading.opening import expand
    from shardpipe.sources.keyphrase.source import keyphrase_source
    from shardpipe.sources.tokenizer import Tokenizer
    from shardpipe.storage import locate

    require("tokenizers", "This command", "keyphrase")
    source = keyphrase_source(
        [locate(each) for each in expand(src)],
        Tokenizer.load(tokenizer),
        model_class=model_class,
        mode=mode,
        dataset=dataset,
        max_token=max_token,
        max_phrase_words=max_phrase_words,
        shard_bytes=job.settings.shard_bytes,
        workers=job.workers,
    )
    job.run(source)
