"""`TrainerMixin` on two ranks, against one process and against the model called by hand.

The manual's Whisper script runs from MinIO, with a small model of random weights. To use the real
model and real speech instead, set `SHARDPIPE_TEST_DATA` and run:

    SHARDPIPE_TEST_WHISPER=openai/whisper-tiny pytest -s tests/trainers -k whisper

After four optimizer steps on CPUs, the unbroken run, the resumed run and a single process then
have the same transcripts of 11 LibriSpeech utterances, and a word error rate of 5.39%.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import shardpipe as sp
from tests.corpora import librispeech_tree
from tests.helpers import numbered
from tests.jobs import launched
from tests.language_models import small_model
from tests.remote import aws_variables, cloud_variables
from tests.trainers import mixed_in
from tests.trainers.mixed_in import EVALUATIONS, SAMPLES, SKIPPED, DictModel, train, trainer_of
from tests.trainers.runs import Interrupted

REAL_WHISPER = os.environ.get("SHARDPIPE_TEST_WHISPER")
SECONDS = 1800 if REAL_WHISPER else 280
pytest.importorskip("transformers", minversion="5.25")  # for TrainerMixin
pytestmark = [pytest.mark.slow, pytest.mark.timeout(SECONDS + 20)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("job")


@pytest.fixture(scope="module")
def data(folder):
    return numbered(folder / "data", SAMPLES)


@pytest.fixture(scope="module")
def speech(request, folder, minio, cli):
    """The URL of LibriSpeech's subsets on MinIO, and the real model's folder if it is asked for."""
    if REAL_WHISPER:
        corpus = request.getfixturevalue("shared") / "librispeech/LibriSpeech"
        corpus = shutil.copytree(corpus, folder / "LibriSpeech")
        (corpus / "train-clean-100/19").rename(corpus / "dev-clean/19")  # which has only one sample
        model = snapshot_download(REAL_WHISPER, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    else:
        corpus, model = folder / "corpus", None
        librispeech_tree(corpus, ["train-clean-100", "dev-clean"], speakers=3, chapters=1)
    cli("convert", "librispeech", corpus, folder / "shards")
    with pytest.MonkeyPatch.context() as patch:
        for name in cloud_variables():
            patch.delenv(name)
        for name, value in aws_variables(minio.endpoint).items():
            patch.setenv(name, value)
        yield minio.upload(folder / "shards", minio.new_bucket()), model


@pytest.fixture(scope="module")
def reports(folder, data, speech):
    with launched(folder, "tests.trainers.mixed_in", *filter(None, speech)) as job:
        assert job.wait(SECONDS) == 0, (folder / "log").read_text()[-8000:]
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


def test_whisper_resumes_from_minio_and_has_the_word_error_rate_of_one_process(
    reports, folder, speech
):
    url, model = speech
    alone = mixed_in.whisper(folder / "unbroken", url, model)  # has only the evaluation left
    said = [sample["text"].lower() for sample in sp.open(f"{url}/dev-clean")]

    assert alone["batches"] == [] and alone["texts"][0] == said and len(set(alone["texts"][1])) > 1
    for report in reports:
        unbroken, resumed = report["unbroken"], report["resumed"]
        print([(run["wer"], run["loss"]) for run in (alone, unbroken, resumed)], len(said))
        assert resumed["batches"] and len(resumed["batches"]) < len(unbroken["batches"])
        assert resumed == unbroken | {"batches": unbroken["batches"][-len(resumed["batches"]) :]}
        assert resumed["weights"] == alone["weights"]
        assert (resumed["texts"], resumed["wer"]) == (alone["texts"], alone["wer"])
        assert resumed["loss"] == pytest.approx(alone["loss"], rel=1e-4)


@pytest.mark.parametrize("case", EVALUATIONS)
def test_evaluation_has_each_sample_once_in_order_and_the_loss_of_all_tokens(reports, data, case):
    numbers = [n for n in EVALUATIONS[case][0] if case != "skips" or n not in SKIPPED]
    options = {"transform": mixed_in.as_tokens, "collate_fn": sp.text.ModelInputs()}
    (batch,) = sp.Stream(data.take(numbers), batch_size=len(numbers), **options)
    with torch.no_grad():
        expected = small_model("llama")(**batch)
    loss = float(expected.loss)

    for report in (report["evaluations"][case] for report in reports):
        assert report["eval_dev_numbers"] == report["test_numbers"] == numbers
        assert report["eval_dev_loss"] == report["test_loss"] == pytest.approx(loss, 1e-5)
        torch.testing.assert_close(torch.tensor(report["logits"]), expected.logits[:, 1, :3])


def test_metrics_by_batch_get_each_sample_once_and_are_told_of_the_last(reports):
    for report in reports:
        batches, lasts = zip(*report["evaluations"]["by batch"], strict=True)
        assert sorted(n for batch in batches for n in batch) == sorted({*range(13)} - SKIPPED)
        assert list(lasts) == [False] * (len(lasts) - 1) + [True]


@pytest.mark.parametrize(("batch_size", "accumulate"), [(2, 1), (16, 1), (3, 4)])
def test_two_ranks_are_resumed_by_one_with_other_sizes(
    reports, folder, data, tmp_path, batch_size, accumulate
):
    run = shutil.copytree(folder / "resized", tmp_path / "run")
    options = {"num_train_epochs": 2, "gradient_accumulation_steps": accumulate}
    seen = [number for report in reports for number in report["first start"]]
    seen += train(run, data, accumulate, batch_size, **options)
    seen += train(run, data, float("inf"), batch_size, **options)

    assert sorted(seen[:SAMPLES]) == sorted(seen[SAMPLES:]) == list(range(SAMPLES))


def test_max_steps_are_all_taken_after_the_batches_have_grown(data, tmp_path):
    seen = train(tmp_path, data, 4, 2, max_steps=9)
    seen += train(tmp_path, data, float("inf"), 21, max_steps=9)

    assert (tmp_path / "checkpoint-9").exists() and not train(tmp_path, data, 1, 21, max_steps=9)
    assert sorted(seen[:SAMPLES]) == sorted(seen[SAMPLES : 2 * SAMPLES]) == list(range(SAMPLES))
    with pytest.raises(sp.ShardpipeError, match="saved with seed=0"):
        train(tmp_path, data, 1, 21, seed=1, max_steps=10)
    assert train(tmp_path, data, 1, 21, seed=1, max_steps=10, ignore_data_skip=True)


def two_epochs(folder, stream, batches=float("inf"), **arguments):
    seen = []
    model = DictModel(seen, batches)
    trainer = trainer_of(model, folder, stream, num_train_epochs=2, save_steps=1, **arguments)
    with contextlib.suppress(Interrupted):
        trainer.train(any(folder.iterdir()))
    return [number for batch in seen for number in batch]


def test_a_remainder_with_more_batches_than_a_whole_epoch_is_all_taken(data, tmp_path):
    seen = two_epochs(tmp_path, sp.Stream(data, batch_size=3, group_by="length"), 1)
    stream = sp.Stream(data, max_batch_length=40, rank=0, world_size=2)
    state = json.loads((tmp_path / "checkpoint-1/trainer_state.json").read_text())
    loader = sp.Loader(stream, num_workers=0)
    loader.load_state_dict(state["stateful_callbacks"]["shardpipe"])
    rest, whole = ([batch["number"].tolist() for batch in loader] for _ in range(2))

    assert seen and len(rest) > len(whole)
    assert two_epochs(tmp_path, stream, save_strategy="no") == [n for b in rest + whole for n in b]


def test_training_goes_on_when_no_full_batch_is_left_of_the_epoch(data, tmp_path):
    two_epochs(tmp_path, sp.Stream(data, batch_size=16, drop_last=True), 1)
    stream = sp.Stream(data, batch_size=30, drop_last=True)

    assert two_epochs(tmp_path, stream, gradient_accumulation_steps=2) == list(range(30))


def test_save_state_has_the_place_of_its_own_step_and_not_the_last_checkpoint_s(data, tmp_path):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 3

    stream, seen = sp.Stream(data, batch_size=1), []
    trainer = trainer_of(DictModel(seen, 99), tmp_path, stream, max_steps=4, save_steps=2)
    trainer.add_callback(Stop)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    trainer_of(DictModel(seen, 99), tmp_path, stream, max_steps=4).train(str(tmp_path))

    assert seen == [[0], [1], [2], [3]]


def test_predictions_keep_their_order_when_a_skipped_sample_shares_its_key(data, tmp_path):
    other = [{"__key__": f"s{n}", "input_ids": np.int32([20 + n]), "number": 20} for n in range(2)]
    mixture = sp.mix([(data.take([0, 1]), 1), (sp.write(other, tmp_path / "other"), 1)])
    options = {"transform": mixed_in.skipping, "collate_fn": sp.text.ModelInputs()}
    predicted = trainer_of(small_model(), tmp_path).predict(
        sp.Stream(mixture, batch_size=4, **options)
    )

    assert predicted.label_ids[:, 0].tolist() == [1, 20, 21]


def test_a_checkpoint_from_within_a_step_does_not_count_its_batches(data, tmp_path):
    class SaveEarly(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                trainer._save_checkpoint(trainer.model, None)  # as `enable_jit_checkpoint` does

    stream, seen = sp.Stream(data, batch_size=8, shuffle=True), []
    trainer = trainer_of(DictModel(seen, 99), tmp_path, stream, max_steps=2, save_strategy="no")
    trainer.add_callback(SaveEarly)
    trainer.train()

    assert train(tmp_path, data, 1, 8, max_steps=2) == seen[1]


def test_packed_rows_keep_the_keys_that_a_model_takes_without_naming_them(data, tmp_path):
    class Wrapper(torch.nn.Module):
        def forward(self, input_ids, labels, **others):
            return {"loss": torch.zeros(())}

    collate = sp.text.ModelInputs(model=None, flatten=True, keep=["__key__", "number"])
    stream = sp.Stream(data, batch_size=4, collate_fn=collate)
    whole = next(iter(stream)).keys()
    for remove, expected in {True: whole - {"__key__", "number"}, False: whole}.items():
        trainer = trainer_of(Wrapper(), tmp_path, stream, remove_unused_columns=remove)
        assert next(iter(trainer.get_train_dataloader())).keys() == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_the_trainer_supplies_its_model_for_packed_rows(data, tmp_path, workers):
    def loss(model, view, *given):
        stream = sp.Stream(view, batch_size=4, collate_fn=sp.text.ModelInputs(*given))
        trainer = trainer_of(model, tmp_path, dataloader_num_workers=workers)
        return trainer.evaluate(stream)["eval_loss"]

    llama, bloom = small_model("llama"), small_model("bloom", "eager")
    rows = data.pack(64, whole=True)

    assert loss(llama, rows) == pytest.approx(loss(llama, data), rel=1e-5)
    assert loss(bloom, rows, None) != pytest.approx(loss(bloom, data), rel=1e-5)
    with pytest.raises(sp.ShardpipeError, match="BloomForCausalLM cannot"):
        loss(bloom, rows)


def test_other_datasets_are_left_to_the_trainer(tmp_path):
    rows = [{"input_ids": [n, 1, 2], "labels": [n, 1, 2]} for n in range(3)]
    trainer = trainer_of(small_model(), tmp_path, rows, max_steps=1, save_strategy="no")

    assert trainer.train().global_step == 1
    assert trainer.predict(rows).label_ids[:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "yields single samples"),
        ({"batch_size": 2, "collate_fn": list}, "yields a list"),
        ({"batch_size": 2, "drop_last": True}, "has drop_last=True"),
        ({"batch_size": 2, "rank": 0, "world_size": 2}, "split among 2 ranks"),
    ],
)
def test_streams_that_would_give_wrong_results_are_refused(data, tmp_path, options, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        trainer_of(small_model(), tmp_path).evaluate(sp.Stream(data, **options))


def test_predictions_of_a_shuffled_view_come_in_its_order_every_time(data, tmp_path):
    view, trainer = data.take([2, 5, 1, 4]), trainer_of(small_model(), tmp_path)
    stream = sp.Stream(view, batch_size=2, shuffle=True, collate_fn=sp.text.ModelInputs())
    for _ in range(2):
        assert trainer.predict(stream).label_ids[:, 0].tolist() == [2, 5, 1, 4]
    assert stream.state_dict()["epoch"] == 0


def test_the_mixin_is_refused_where_it_would_have_no_effect():
    with pytest.raises(sp.ShardpipeError, match="after the trainer"):
        type("Mine", (transformers.Trainer, sp.trainers.TrainerMixin), {})


def test_no_trainer_is_imported_and_lightning_s_plugin_needs_nothing():
    code = (
        "import sys, shardpipe.lightning_plugin; assert 'numpy' not in sys.modules\n"
        "from shardpipe import gather, trainers\n"
        "assert not {'transformers', 'lightning', 'pytorch_lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
