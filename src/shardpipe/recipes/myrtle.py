"""The DeepSpeech 1 and 2 loaders of MyrtleSoftware/deepspeech."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Unpack

import torch

from shardpipe.dataset.dataset import Dataset
from shardpipe.options import Function, functions
from shardpipe.recipes.options import StreamOptions
from shardpipe.recipes.speech_data import check_rate, check_speech, stored_stage
from shardpipe.speech.features import MFCC, LogSpectrogram, Normalize, StackContext
from shardpipe.speech.labels import Alphabet, Labels
from shardpipe.stream import memory
from shardpipe.stream.collate import Collate
from shardpipe.stream.stream import Stream


def deepspeech1(
    data: Dataset,
    *,
    train: bool,
    batch_size: int = 16,
    alphabet: Alphabet | None = None,
    unknown: Literal["error", "drop"] = "error",
    augment: Function | Sequence[Function] | None = None,
    seed: int = 0,
    **stream_options: Unpack[StreamOptions],
) -> Stream:
    """Stream `((x [T, B, 494], lengths [B]), labels)`: MFCCs with context, longest first.

    Training shuffles; evaluation goes from short to long. `data` holds 16 kHz audio, or the
    features of `speech.MFCC`. `augment` transforms the finished features, in training only.
    """
    steps: list[Function] = [*_features(data, MFCC(), 26), StackContext(normalize=True)]
    check_speech(data, 0)
    labels = Labels(alphabet or Alphabet(), lowercase=True, unknown=unknown)
    options = {"batch_size": batch_size, "seed": seed, **stream_options}
    return _stream(data, train, [*steps, labels], augment, _TimeFirst(convolved=False), options)


def deepspeech2(
    data: Dataset,
    *,
    train: bool,
    batch_size: int = 16,
    alphabet: Alphabet | None = None,
    unknown: Literal["error", "drop"] = "error",
    augment: Function | Sequence[Function] | None = None,
    seed: int = 0,
    **stream_options: Unpack[StreamOptions],
) -> Stream:
    """Stream `((x [T, B, 161], lengths [B]), labels)`: log spectrograms, longest first.

    The lengths are those after the network's two convolutions. `data` holds 16 kHz audio, or the
    features of `speech.LogSpectrogram`. The rest is as in `deepspeech1`.
    """
    steps: list[Function] = [*_features(data, LogSpectrogram(), 161), Normalize()]
    check_speech(data, LogSpectrogram.n_fft)
    labels = Labels(alphabet or Alphabet(), lowercase=True, unknown=unknown)
    options = {"batch_size": batch_size, "seed": seed, **stream_options}
    return _stream(data, train, [*steps, labels], augment, _TimeFirst(convolved=True), options)


def _features(data: Dataset, transform: Function, width: int) -> list[Function]:
    return [] if stored_stage(data, [(transform, width)]) else [transform]


def _stream(
    data: Dataset,
    train: bool,
    steps: list[Function],
    augment: Any,
    arrange: Function,
    options: dict[str, Any],
) -> Stream:
    steps = [check_rate, _strip, *steps, *(functions("augment", augment) if train else ())]
    ordered = data if train else data.sort_by("duration")
    collate = Collate(lists=["features", "labels"])
    return Stream(
        ordered,
        shuffle=train,
        transform=steps,
        collate_fn=collate,
        batch_transform=arrange,
        **options,
    )


def _strip(sample: Mapping[str, Any]) -> dict[str, Any]:
    return {**sample, "text": sample["text"].strip()}


@dataclass(frozen=True)
class _TimeFirst:
    convolved: bool

    def __call__(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        features = batch["features"]
        order = sorted(range(len(features)), key=lambda place: -len(features[place]))
        frames = [len(features[place]) for place in order]
        padded = memory.empty((frames[0], len(order), features[0].shape[1]), torch.float32)
        out = padded.numpy()
        for column, (place, count) in enumerate(zip(order, frames, strict=True)):
            out[:count, column], out[count:, column] = features[place].numpy(), 0
        lengths = [int((count - 9) / 2) for count in frames] if self.convolved else frames
        inputs = padded, torch.tensor(lengths, dtype=torch.int32)
        return inputs, [batch["labels"][place] for place in order]
