"""`shardpipe convert kaldi`, `librispeech` and `deepspeech`."""

import contextlib
from typing import Annotated, Literal

import typer

from shardpipe.cli.common import spaced_names
from shardpipe.cli.convert.job import Channel, Job, Splits, split_names
from shardpipe.errors import UsageError


def kaldi(
    job: Job,
    src: Annotated[
        str,
        typer.Argument(metavar="DIR", help="A folder with wav.scp, or a folder of such folders."),
    ],
    root: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="Where relative paths start.  [default: here, or in or above DIR]"
        ),
    ] = None,
    trust_commands: Annotated[
        bool,
        typer.Option(
            "--trust-commands",
            help="Run the commands in wav.scp. They can do anything that you can.",
        ),
    ] = False,
    channel: Channel = None,
    splits: Splits = None,
) -> None:
    """Convert a Kaldi data folder: wav.scp, with any of segments, text and utt2spk.

    \b
    Example:
      shardpipe convert kaldi data/train shards/train
    """
    from shardpipe.sources.media.kaldi import kaldi_sources
    from shardpipe.storage import locate

    sources = kaldi_sources(
        locate(src),
        wanted=split_names(splits),
        root=locate(root) if root else None,
        channel=channel,
        trust=trust_commands,
    )
    job.run_all(sources)


def librispeech(
    job: Job,
    src: Annotated[
        str,
        typer.Argument(
            metavar="SRC",
            help="The LibriSpeech folder, its parent, one subset's folder, a .tar.gz file or a "
            "folder of them.",
        ),
    ],
    subsets: Annotated[
        str | None, typer.Option(metavar="A,B", help="Which subsets.  [default: all in SRC]")
    ] = None,
    audio: Annotated[
        Literal["flac", "wav"],
        typer.Option(case_sensitive=False, help="Keep the FLAC bytes, or store 16-bit WAV."),
    ] = "flac",
    download: Annotated[
        bool, typer.Option("--download", help="First fetch --subsets into the folder SRC.")
    ] = False,
    mirror: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Where --download finds SUBSET.tar.gz.  [default: OpenSLR]"
        ),
    ] = None,
) -> None:
    """Convert LibriSpeech, or a corpus in its layout, to one dataset per subset: OUT/SUBSET.

    The layout is SUBSET/SPEAKER/CHAPTER/, with ids such as 19-198-0000.

    \b
    Example:
      shardpipe convert librispeech LibriSpeech/ shards/ --subsets dev-clean,test-clean
    """
    from shardpipe.sources import openslr
    from shardpipe.sources.librispeech import archive_subsets, find_subsets
    from shardpipe.storage import locate

    names = list(dict.fromkeys(spaced_names(subsets)))
    if subsets is not None and not names:
        raise UsageError("--subsets is empty. Name one or more, such as dev-clean,test-clean.")
    if mirror and not download:
        raise UsageError("--mirror has no effect without --download. Add that, or leave it out.")
    source = locate(src)
    if download:
        archives = openslr.download(names, source, mirror or openslr.DEFAULT_MIRROR, job.progress)
        groups = archive_subsets(archives, [], audio, job.progress)
    else:
        groups = find_subsets(source, names, audio, job.progress)

    with contextlib.closing(groups):
        for group in groups:
            job.run_all(group)


def deepspeech(
    job: Job,
    src: Annotated[list[str], typer.Argument(metavar="SRC...", help="CSV and SDB files.")],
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
        Literal["keep", "flac", "wav"],
        typer.Option(
            case_sensitive=False,
            help="The audio format to store. With keep, sources in different formats are stored in "
            "one lossless format.",
        ),
    ] = "keep",
) -> None:
    """Convert Mozilla DeepSpeech's CSV and SDB collections to one dataset, shortest first.

    \b
    Example:
      shardpipe convert deepspeech train.csv more.sdb shards/train --sample-rate 16000
    """
    from shardpipe.reading.opening import expand
    from shardpipe.sources.deepspeech.source import deepspeech_source
    from shardpipe.storage import locate

    source = deepspeech_source(
        [locate(each) for each in expand(src)],
        container=audio,
        sample_rate=sample_rate,
        shard_bytes=job.settings.shard_bytes,
        workers=job.workers,
        progress=job.progress,
    )
    job.run(source)
