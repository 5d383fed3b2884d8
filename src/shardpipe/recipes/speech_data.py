"""What the speech recipes share: telling stored features from audio, and checks on the data."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardpipe.codecs.files import npy
from shardpipe.errors import DataError, UsageError
from shardpipe.reading.dataset import Dataset, view_of
from shardpipe.recipes.options import refuse_short

SAMPLE_RATE = 16000


def stored_stage(data: Dataset, stages: Sequence[tuple[Any, int]]) -> Any:
    """Return the transform in `stages` that made the dataset's features, or None if it has audio.

    Each stage is a transform and the width of its features. Features that a user's own transform
    made are matched by their width alone.
    """
    found: set[Any] = set()
    for part in view_of(data).parts:
        fields, options = part.fields, part.store.manifest.options
        if "audio" in fields:
            found.add(None)
            continue
        row = npy.row_shape(fields["features"]) if "features" in fields else None
        made_by = str(options.get("transform_repr", ""))
        built_in = str(options.get("transform", "")).startswith("shardpipe.")
        fitting = [
            t for t, width in stages if row == (width,) and (not built_in or made_by == repr(t))
        ]
        if not fitting:
            has = (
                f"features of shape [T, {', '.join(map(str, row))}] {made_by}"
                if row
                else list(fields)
            )
            names = " or ".join(f"shardpipe.speech:{type(each).__name__}" for each, _ in stages)
            raise UsageError(
                f"This recipe needs audio or its own features, but {part.store.folder} has {has}. "
                "Make audio with `shardpipe convert librispeech` or `deepspeech`, and features from "
                f"that with `shardpipe convert shards --transform {names}`."
            )
        found.add(fitting[0])
    if len(found) > 1:
        raise UsageError(
            "The datasets hold audio or features of different stages. Give each a stream of its own."
        )
    return found.pop()


def check_speech(data: Dataset, window: int, *, labelled: bool = True) -> None:
    """Refuse data without transcripts, or with audio shorter than one window at 16 kHz."""
    if labelled and not all("text" in part.fields for part in view_of(data).parts):
        raise UsageError(
            f"This recipe needs transcripts, but {data} has no 'text'. Convert labelled data."
        )
    refuse_short(data, "duration", window / SAMPLE_RATE, f"one window of {window} samples")


def check_rate(sample: Mapping[str, Any]) -> Mapping[str, Any]:
    """A transform that refuses audio, or features of audio, at another rate than 16 kHz."""
    if sample.get("sample_rate", SAMPLE_RATE) != SAMPLE_RATE:
        raise DataError(
            f"Its audio has {sample['sample_rate']} Hz, and this recipe needs {SAMPLE_RATE}. Convert "
            f"with --sample-rate {SAMPLE_RATE}."
        )
    return sample
