"""Batches for Hugging Face models."""

import numpy as np
import pytest
import torch

import shardpipe as sp
from tests.helpers import plain
from tests.text_corpora import jsonl


@pytest.mark.parametrize(
    ("extra", "labels"),
    [
        ([{}, {}], [[5, 0], [7, -100]]),
        ([{"labels": [1, 2]}, {"labels": [3]}], [[1, 2], [3, -100]]),
        ([{"label": 1}, {"label": 0}], [1, 0]),
    ],
)
def test_model_inputs_are_what_models_take(tmp_path, run_cli, extra, labels):
    records = [
        {"input_ids": ids, "note": "x", **more}
        for ids, more in zip([[5, 0], [7]], extra, strict=True)
    ]
    run_cli("convert", "tokens", jsonl(tmp_path / "in.jsonl", records), tmp_path / "out")
    (batch,) = sp.Stream(sp.open(tmp_path / "out"), batch_size=2, collate_fn=sp.text.ModelInputs())

    expected = {"input_ids": [[5, 0], [7, 0]], "attention_mask": [[1, 1], [1, 0]], "labels": labels}
    assert plain(batch) == plain({name: torch.tensor(value) for name, value in expected.items()})


@pytest.mark.slow
def test_a_real_model_learns_from_the_batches(tmp_path, run_cli):
    import transformers

    name = "distilbert/distilgpt2"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        reference = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    texts = [f"Shard {n} holds {'many ' * n}samples." for n in range(4)]
    source = jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    run_cli("convert", "tokens", source, tmp_path / "out", "--tokenizer", name)
    data = sp.open(tmp_path / "out")
    assert [sample["input_ids"].tolist() for sample in data] == reference(texts)["input_ids"]
    assert data.info["pad_id"] == reference.eos_token_id

    stream = sp.Stream(data, batch_size=4, shuffle=True, collate_fn=sp.text.ModelInputs())
    optimizer, losses = torch.optim.SGD(model.parameters(), 2e-4), []
    for _, batch in zip(range(4), sp.Loader(stream, num_workers=1).forever(), strict=False):
        loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert np.all(np.diff(losses) < 0)


@pytest.mark.parametrize(("label", "dtype"), [(0.5, torch.float32), (True, torch.int64)])
def test_labels_have_a_type_that_losses_take(tmp_path, label, dtype):
    data = sp.write([{"input_ids": np.arange(2), "label": label}], tmp_path)
    (batch,) = sp.Stream(data, batch_size=1, collate_fn=sp.text.ModelInputs())

    assert batch["labels"].dtype == dtype and batch["labels"].item() == label


def test_a_mask_that_belongs_to_other_ids_is_refused(tmp_path, run_cli):
    records = [{"input_ids": [4] * n, "attention_mask": [1] * 2} for n in (1, 2)]
    run_cli("convert", "tokens", jsonl(tmp_path / "in.jsonl", records), tmp_path / "out")

    with pytest.raises(sp.ShardpipeError, match="differ in length"):
        list(sp.Stream(sp.open(tmp_path / "out"), batch_size=2, collate_fn=sp.text.ModelInputs()))
