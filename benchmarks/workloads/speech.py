"""Speech: shuffled LibriSpeech FLAC to 80-bin log-mel, in padded batches of 32."""

from __future__ import annotations

import io
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks import ours
from benchmarks.limit import Limit
from benchmarks.workloads import CORES, SHARED_DATA, Contender, Epochs, Tally, Workload

BATCH_SIZE = 32
SUBSET = "train-clean-100"
# 24 equal shards of whole batches at scale 1, so that webdataset's workers get equal shares.
UTTERANCES = 1152
PER_SHARD = 48
FRAMES_PER_SECOND = 100

Sample = dict[str, Any]


def utterances(tree: Path) -> Iterator[tuple[Path, str]]:
    """Yield each FLAC file of a LibriSpeech tree with its transcript."""
    for transcript in sorted(tree.rglob("[!.]*.trans.txt")):
        for line in transcript.read_text("utf-8-sig").splitlines():
            if line.strip():
                key, text = line.split(maxsplit=1)
                yield transcript.with_name(f"{key}.flac"), text


def build(source: Path, out: Path, scale: float) -> None:
    """Repeat the source's utterances under new ids, as copies that share no cached pages."""
    real = list(utterances(source))
    if not real:
        sys.exit(f"{source} holds no LibriSpeech transcripts: name a tree with --source speech=DIR")
    for i, (path, text) in enumerate(islice(cycle(real), max(1, round(UTTERANCES * scale)))):
        speaker, number = divmod(i, PER_SHARD)
        chapter = out / "LibriSpeech" / SUBSET / str(speaker + 1) / "1"
        chapter.mkdir(parents=True, exist_ok=True)
        key = f"{speaker + 1}-1-{number:04}"
        shutil.copyfile(path, chapter / f"{key}.flac")
        with (chapter / f"{speaker + 1}-1.trans.txt").open("a", encoding="utf-8") as transcript:
            print(key, text, file=transcript)


def write_shardpipe(corpus: Path, out: Path) -> None:
    """Convert as a user would, from the command line."""
    ours.convert("librispeech", corpus, out)


def write_webdataset(corpus: Path, out: Path) -> None:
    """Write the same FLAC bytes and texts with `ShardWriter`."""
    import webdataset

    with webdataset.ShardWriter(str(out / "%06d.tar"), maxcount=PER_SHARD, verbose=0) as writer:
        for path, text in utterances(corpus):
            writer.write({"__key__": path.stem, "flac": path.read_bytes(), "txt": text})


def _stream(folder: Path) -> Any:
    import shardpipe as sp

    data = sp.open(str(folder / SUBSET))
    return sp.Stream(data, batch_size=BATCH_SIZE, shuffle=True, transform=sp.speech.LogMel())


def stock_features() -> Callable[[str, Any, str], Sample]:
    """Return what peers do to a key, a FLAC path or file and a text: soundfile and torchaudio."""
    import soundfile
    import torch
    import torchaudio

    mel = torchaudio.transforms.MelSpectrogram(16000, n_fft=400, hop_length=160, n_mels=80)

    def features(key: str, flac: Any, text: str) -> Sample:
        audio = torch.from_numpy(soundfile.read(flac, dtype="float32")[0])
        return {"__key__": key, "features": mel(audio).clamp_(min=1e-10).log_().T, "text": text}

    return features


def stock_collate(samples: list[Sample]) -> Sample:
    """Pad as peers do."""
    import torch

    features = [sample["features"] for sample in samples]
    return {
        "__key__": [sample["__key__"] for sample in samples],
        "text": [sample["text"] for sample in samples],
        "features": torch.nn.utils.rnn.pad_sequence(features, batch_first=True),
        "features_lengths": torch.tensor([len(one) for one in features]),
    }


def open_webdataset(folder: Path, workers: int) -> Epochs:
    """Shuffled shards, a buffer of 1,000 undecoded samples, and batches made in the workers."""
    import webdataset

    features = stock_features()
    shards = sorted(map(str, folder.glob("*.tar")))
    dataset = (
        webdataset.WebDataset(shards, shardshuffle=100, empty_check=False)
        .shuffle(1000)
        .map(lambda raw: features(raw["__key__"], io.BytesIO(raw["flac"]), raw["txt"].decode()))
        .batched(BATCH_SIZE, collation_fn=stock_collate)
    )
    loader = webdataset.WebLoader(
        dataset, batch_size=None, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda epoch: loader


def open_map_style(folder: Path, workers: int) -> Epochs:
    """A `DataLoader` over the FLAC files themselves."""
    from torch.utils.data import DataLoader, Dataset

    features = stock_features()
    items = list(utterances(folder))

    class Files(Dataset[Sample]):
        def __len__(self) -> int:
            return len(items)

        def __getitem__(self, index: int) -> Sample:
            path, text = items[index]
            return features(path.stem, path, text)

    loader = DataLoader(
        Files(),
        BATCH_SIZE,
        shuffle=True,
        collate_fn=stock_collate,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    return lambda epoch: loader


def open_limit(folder: Path, workers: int) -> Epochs:
    """shardpipe's kernels on bytes in memory, with no checksums and no padding."""
    import torch

    from shardpipe.format.audio import decode
    from shardpipe.speech.spectra import log_mel

    def kernels(item: tuple[str, bytes, str]) -> Sample:
        key, flac, text = item
        audio, rate = decode(flac)
        return {"__key__": key, "features": log_mel(torch.from_numpy(audio), rate), "text": text}

    items = [(path.stem, path.read_bytes(), text) for path, text in utterances(folder)]
    return Limit(items, kernels, stock_collate, workers, items_per_task=8)


def tally(batch: Sample) -> Tally:
    """Weigh each sample's features by its key and text, so that a swap or a repeat shows."""
    lengths = batch["features_lengths"].tolist()
    rows = zip(batch["__key__"], batch["text"], batch["features"], lengths, strict=True)
    checksum = sum(
        zlib.crc32(f"{key} {text}".encode()) / 2**32 * features[:length].abs().sum().item()
        for key, text, features, length in rows
    )
    return Tally(len(lengths), sum(lengths) / FRAMES_PER_SECOND, checksum)


WORKLOAD = Workload(
    unit="s of audio",
    source=SHARED_DATA / "librispeech",
    build=build,
    stores={"webdataset": write_webdataset, "shardpipe": write_shardpipe},
    contenders={
        "webdataset": Contender(open_webdataset, "webdataset"),
        "map-style": Contender(open_map_style),
        **ours.contenders(_stream),
        "limit": Contender(open_limit, worker_counts=(CORES,)),
    },
    count=lambda batch: len(batch["text"]),
    tally=tally,
)
