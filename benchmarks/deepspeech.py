"""The three DeepSpeech loaders as one would write them with the usual libraries.

They are the baseline of the recipes' workloads, and an independent reference for the tests.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import ours
from benchmarks.workloads import Contender, Epochs, Tally, Workload, speech

BATCH_SIZE = 16
SYMBOLS = " abcdefghijklmnopqrstuvwxyz'"


def _normalised(features: Any) -> Any:
    return ((features - features.mean()) / features.std()).astype(np.float32)


def deepspeech1(audio: Any) -> Any:
    """Features of int16 audio, by python_speech_features."""
    import python_speech_features

    mfcc = python_speech_features.mfcc(audio, 16000, winlen=0.025, winstep=0.02, numcep=26)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(mfcc, ((9, 9), (0, 0))), (19, 26))
    return _normalised(windows.reshape(len(mfcc), -1))


def deepspeech2(audio: Any) -> Any:
    """Features of int16 audio, by librosa."""
    import librosa

    spectrum = librosa.stft(
        audio.astype(np.float32), n_fft=320, hop_length=160, window="hamming", pad_mode="reflect"
    )
    return _normalised(np.log1p(np.abs(spectrum)).T)


@functools.cache
def _triangles() -> Any:
    mels = 1127 * np.log(1 + np.arange(257) * 8000 / 256 / 700)
    points = np.linspace(1127 * np.log(1 + 20 / 700), mels[-1], 42)
    bank = np.array([np.interp(mels, points[n : n + 3], [0, 1, 0]) for n in range(40)])
    bank[:, :2] = 0
    return bank.astype(np.float32)


def mozilla_deepspeech(audio: Any) -> Any:
    """Features of int16 audio, by librosa and SciPy."""
    import librosa
    import scipy.fft

    power = (
        np.abs(
            librosa.stft(audio.astype(np.float32) / 32767, n_fft=512, hop_length=320, center=False)
        )
        ** 2
    )
    logs = np.log(np.maximum(_triangles() @ np.sqrt(power), 1e-12))
    return (scipy.fft.dct(logs, axis=0)[:26] / np.sqrt(80)).T.astype(np.float32)


def _collate(samples: list[Any], *, recipe: str) -> Any:
    import torch

    pad = torch.nn.utils.rnn.pad_sequence
    if recipe != "mozilla_deepspeech":
        samples = sorted(samples, key=lambda sample: -len(sample[1]))
    keys, features, labels = map(list, zip(*samples, strict=True))
    lengths = torch.tensor([len(each) for each in features], dtype=torch.int32)
    if recipe == "mozilla_deepspeech":
        dense = pad(labels, batch_first=True, padding_value=-1)
        sparse = torch.sparse_coo_tensor(
            (dense >= 0).nonzero().T, torch.cat(labels), dense.shape, check_invariants=False
        )
        return keys, (pad(features, batch_first=True), lengths), sparse
    return (
        pad(features),
        ((lengths - 9) / 2).int() if recipe == "deepspeech2" else lengths,
    ), labels


def workload(recipe: str, cached_stage: str) -> Workload:
    """Return the workload of one recipe, whose feature cache holds this transform's output."""
    is_mozilla = recipe == "mozilla_deepspeech"

    def open_map_style(folder: Path, workers: int) -> Epochs:
        import soundfile
        import torch

        items = sorted(speech.utterances(folder), key=lambda item: soundfile.info(item[0]).frames)

        class Files(torch.utils.data.Dataset[Any]):
            def __len__(self) -> int:
                return len(items)

            def __getitem__(self, index: int) -> Any:
                path, text = items[index]
                features = globals()[recipe](soundfile.read(path, dtype="int16")[0])
                labels = torch.tensor([SYMBOLS.index(c) for c in text.lower()], dtype=torch.int32)
                return path.stem, torch.from_numpy(features), labels

        def one_thread(_: int) -> None:
            import threadpoolctl

            globals()[recipe](np.arange(999, dtype=np.int16))  # loads the libraries
            threadpoolctl.threadpool_limits(1)

        loader = torch.utils.data.DataLoader(
            Files(),
            BATCH_SIZE,
            shuffle=not is_mozilla,
            drop_last=is_mozilla,
            collate_fn=functools.partial(_collate, recipe=recipe),
            num_workers=workers,
            persistent_workers=True,
            worker_init_fn=one_thread,
        )
        return lambda epoch: loader

    def stream(folder: Path) -> Any:
        import shardpipe as sp

        options = {"lowercase": True} if is_mozilla else {}
        return getattr(sp.recipes, recipe)(
            sp.open(folder / speech.SUBSET), train=True, batch_size=BATCH_SIZE, **options
        )

    def write_cached(corpus: Path, out: Path) -> None:
        speech.write_shardpipe(corpus, out / "audio")
        transform = f"shardpipe.speech:{cached_stage}"
        ours.convert(
            "shards", out / "audio" / speech.SUBSET, out / speech.SUBSET, "--transform", transform
        )

    def tally(batch: Any) -> Tally:
        (features, lengths), labels = batch[-2:]
        numbers = (
            labels.coalesce().values().sum() if is_mozilla else sum(each.sum() for each in labels)
        )
        return Tally(
            len(lengths), len(lengths), features.abs().sum().item() + int(numbers + lengths.sum())
        )

    loader = ours.contenders(stream)["shardpipe"]
    return Workload(
        unit="utterances",
        source=speech.WORKLOAD.source,
        build=speech.build,
        stores={"shardpipe": speech.write_shardpipe, "cached": write_cached},
        contenders={
            "map-style": Contender(open_map_style),
            "shardpipe": loader,
            "shardpipe-cached": Contender(loader.open, "cached"),
        },
        count=lambda batch: len(batch[-2][1]),
        tally=tally,
        tolerance=1e-5,
    )
