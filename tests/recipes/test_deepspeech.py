"""The three DeepSpeech recipes, against independent libraries."""

import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from benchmarks import deepspeech as reference
from shardpipe import speech
from tests.corpora import librispeech_tree
from tests.helpers import plain
from tests.sounds import clips

RECIPES = ["deepspeech1", "deepspeech2", "mozilla_deepspeech"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, cli):
    folder = tmp_path_factory.mktemp("corpus")
    utterances = librispeech_tree(folder)
    cli("convert", "librispeech", folder, folder / "shards")
    return folder / "shards" / "dev-clean", sorted(
        utterances.values(), key=lambda each: each.frames
    )


def stream_of(recipe, data, **options):
    case = {"lowercase": True} if recipe == "mozilla_deepspeech" else {}
    return getattr(sp.recipes, recipe)(data, **{"train": False, "batch_size": 5, **case, **options})


def dense(batch):
    return [*batch[:-1], batch[-1].to_dense() if isinstance(batch[-1], torch.Tensor) else batch[-1]]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_batches_are_the_references_in_order_layout_and_values(corpus, recipe):
    folder, utterances = corpus
    samples = [
        (
            each.key,
            torch.from_numpy(
                getattr(reference, recipe)(soundfile.read(each.flac, dtype="int16")[0])
            ),
            torch.tensor(
                [reference.SYMBOLS.index(c) for c in each.text.lower()], dtype=torch.int32
            ),
        )
        for each in utterances
    ]
    stream = stream_of(recipe, sp.open(folder))
    batches = list(sp.Loader(stream, num_workers=1))

    assert len(batches) == 3 and batches[0][-2][0].is_contiguous()
    for step, batch in enumerate(batches):
        expected = reference._collate(samples[5 * step :][:5], recipe=recipe)
        torch.testing.assert_close(batch[-2], expected[-2], atol=1e-4, rtol=1e-4)
        assert plain(batch[:-2]) == plain(expected[:-2])
        if recipe == "mozilla_deepspeech":
            torch.testing.assert_close(batch[-1], expected[-1].coalesce())
        else:
            assert plain(batch[-1]) == plain(expected[-1])
    stock = DataLoader(stream, None, num_workers=1)
    assert plain(list(map(dense, batches))) == plain(list(map(dense, stock)))


@pytest.mark.parametrize("recipe", RECIPES)
def test_silence_gives_no_nan(tmp_path, recipe):
    (batch,) = stream_of(recipe, clips(tmp_path, torch.zeros(2000)))

    assert batch[-2][0].isfinite().all()


def test_training_shuffles_for_myrtle_and_runs_short_to_long_for_mozilla(corpus):
    data, keys = sp.open(corpus[0]), [each.key for each in corpus[1]]
    loader = sp.Loader(stream_of("deepspeech2", data, train=True), num_workers=0)
    epochs = [[batch[0][1].tolist() for batch in loader] for _ in range(2)]
    assert epochs[0] != epochs[1] and [len(lengths) for lengths in epochs[0]] == [5, 5, 2]

    def ids(**options):
        return [batch[0] for batch in stream_of("mozilla_deepspeech", data, train=True, **options)]

    assert ids(rank=1, world_size=2) == [keys[1:10:2]]
    assert ids(reverse=True, limit=7) == [keys[::-1][:5]]


@pytest.mark.parametrize(
    ("recipe", "stage"),
    [
        ("deepspeech1", "MFCC"),
        ("deepspeech2", "LogSpectrogram"),
        ("mozilla_deepspeech", "PowerSpectrogram"),
        ("mozilla_deepspeech", "TensorFlowMFCC"),
    ],
)
def test_cached_features_give_the_same_batches_and_later_augmentation_still_varies(
    corpus, tmp_path, run_cli, recipe, stage
):
    run_cli(
        "convert",
        "shards",
        corpus[0],
        tmp_path,
        "--transform",
        f"shardpipe.speech:{stage}",
        "--workers",
        1,
    )
    augment = ["add[stddev=1]"] if recipe == "mozilla_deepspeech" else speech.SpecAugment()
    cached, plain_audio = (
        sp.Loader(
            stream_of(recipe, sp.open(folder), train=True, batch_size=12, augment=augment),
            num_workers=0,
        )
        for folder in (tmp_path, corpus[0])
    )
    epochs = [[batch[-2] for batch in cached] for _ in range(2)]

    torch.testing.assert_close(epochs, [[batch[-2] for batch in plain_audio] for _ in range(2)])
    assert plain(epochs[0]) != plain(epochs[1])
    for other in set(RECIPES) - {recipe}:
        with pytest.raises(sp.ShardpipeError, match="its own features"):
            stream_of(other, sp.open(tmp_path))
    if recipe == "mozilla_deepspeech":
        with pytest.raises(sp.ShardpipeError, match="come after Reverb"):
            stream_of(recipe, sp.open(tmp_path), train=True, augment=["reverb"])


@pytest.mark.parametrize(
    ("recipe", "clip", "message"),
    [
        (
            "deepspeech1",
            {"text": "a_b"},
            "'0': Character 2 of its text, '_', is not in the alphabet",
        ),
        ("deepspeech1", {"rate": 8000}, "'0'.*8000 Hz.*--sample-rate"),
        ("deepspeech2", {"rate": 64000}, "'0' is shorter than one window"),
        ("mozilla_deepspeech", {"rate": 64000}, "'0' is shorter than one window"),
        ("mozilla_deepspeech", {"text": ""}, "'0': Its transcript is empty"),
    ],
)
def test_unusable_samples_are_named(tmp_path, recipe, clip, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        list(stream_of(recipe, clips(tmp_path, torch.ones(1000), **clip)))


def test_dropped_characters_are_reported(tmp_path, caplog):
    data = clips(tmp_path, torch.ones(999), torch.ones(999), text=" A_é b ")
    ((_, labels),) = stream_of("deepspeech1", data, unknown="drop")

    assert labels[0].tolist() == [1, 0, 2] and len(caplog.records) == 2


def test_unlabelled_audio_at_any_rate_can_be_evaluated_but_not_trained_on(tmp_path, caplog):
    data = sp.write([{"audio": torch.ones(r), "sample_rate": r} for r in (8000, 44100)], tmp_path)
    ((_, (_, lengths), labels),) = stream_of("mozilla_deepspeech", data)

    assert lengths.tolist() == [49, 49] and labels.shape == (2, 0) and not caplog.text
    ((_, (_, lengths), _),) = stream_of("mozilla_deepspeech", data, resample=False)
    assert lengths.tolist() == [24, 137] and "resample=False" in caplog.text
    with pytest.raises(sp.ShardpipeError, match="needs transcripts"):
        stream_of("mozilla_deepspeech", data, train=True)


@pytest.mark.parametrize("recipe", RECIPES)
def test_data_of_another_kind_is_told_what_the_recipe_needs(tmp_path, recipe):
    data = sp.write([{"input_ids": np.arange(3), "text": "a"}], tmp_path)

    with pytest.raises(sp.ShardpipeError, match="needs audio"):
        stream_of(recipe, data)
    with pytest.raises(sp.ShardpipeError, match="Expected a dataset"):
        stream_of(recipe, str(tmp_path))
