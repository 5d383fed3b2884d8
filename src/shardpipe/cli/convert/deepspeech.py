"""`shardpipe convert deepspeech`."""

import enum
from typing import Annotated

import typer

from shardpipe.cli.convert.job import Job, Out


class Audio(enum.StrEnum):
    KEEP = "keep"
    FLAC = "flac"
    WAV = "wav"


def deepspeech(
    job: Job,
    src: Annotated[list[str], typer.Argument(metavar="SRC...", help="CSV and SDB files.")],
    out: Out,
    sample_rate: Annotated[
        int | None,
        typer.Option(
            min=1000,
            max=384_000,
            metavar="HZ",
            help="Resample to this.  [default: each file's own]",
        ),
    ] = None,
    audio: Annotated[
        Audio,
        typer.Option(
            case_sensitive=False,
            help="The audio format to store. With keep, sources in different formats are stored in "
            "one lossless format.",
        ),
    ] = Audio.KEEP,
) -> None:
    """Convert Mozilla DeepSpeech's CSV and SDB collections to one dataset, shortest first.

    \b
    Example:
      shardpipe convert deepspeech train.csv more.sdb shards/train --sample-rate 16000
    """
    from shardpipe.reading.opening import expand
    from shardpipe.sources.deepspeech.source import deepspeech_source
    from shardpipe.storage import locate

    target = locate(out)
    source = deepspeech_source(
        [locate(each) for each in expand(src)],
        container=audio.value,
        sample_rate=sample_rate,
        shard_bytes=job.settings.shard_bytes,
        workers=job.workers,
        progress=job.progress,
    )
    job.run(source, target)
