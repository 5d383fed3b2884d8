"""A model's loss on packed rows is its loss on the documents alone, or the rows are refused.

To sweep every causal family of the installed `transformers`, and list the outcomes:

    SHARDPIPE_TEST_FAMILIES=all pytest tests/text/test_families.py -k sweep -s
"""

import copy
import gc
import os
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
import transformers

import shardpipe as sp
from tests.text.families import FAMILIES, FLASH, replace_flash_kernels, tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]
DOCUMENTS = [np.random.default_rng(n).integers(4, 120, n) for n in (9, 14, 3, 11, 17, 5, 8)]
ATTENTIONS = ["eager", "sdpa", FLASH]
#: These must not be refused, under any attention.
APART = ["llama", "gpt2", "gemma3_text", "qwen3_moe", "deepseek_v3", "gpt_neox", "phi3"]
OTHERS = ["bloom", "mpt", "mamba", "lfm2", "qwen3_next", "falcon", "opt", "gpt_oss", "roberta"]
OTHERS += ["stablelm"]
SWEPT = FAMILIES if os.environ.get("SHARDPIPE_TEST_FAMILIES") == "all" else APART + OTHERS


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return sp.write([{"input_ids": ids} for ids in DOCUMENTS], tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def _flash_kernels(monkeypatch):
    replace_flash_kernels(monkeypatch)


def packed(data, collate):
    (batch,) = sp.Stream(data.pack(28, whole=True), batch_size=9, collate_fn=collate)
    return batch


def attempt(data, collate):
    try:
        return packed(data, collate)
    except sp.ShardpipeError as error:
        return str(error)


def losses(logits, labels):
    each = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return each[labels[:, 1:] != -100]


def alone(model):
    rows = [torch.from_numpy(ids)[None] for ids in DOCUMENTS]
    outputs = [model(input_ids=ids, labels=ids, use_cache=False) for ids in rows]
    return torch.cat([losses(each.logits, ids) for each, ids in zip(outputs, rows, strict=True)])


def assert_equal_losses(model, batch, expected):
    """Compare each token's loss, since a leak raises some and lowers others."""
    found = losses(model(**batch).logits, batch["labels"])
    torch.testing.assert_close(found.sort().values, expected.sort().values, atol=1e-4, rtol=0)


def random_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("family", SWEPT)
@torch.no_grad()
def test_sweep(data, family, attention):
    try:
        model = tiny(family, attention)
        expected = alone(model)
    except Exception as error:
        assert family not in APART
        print(f"\n{family} {attention}: not built ({str(error)[:80]!r})")
        return
    before = random_states()
    collate = sp.text.ModelInputs(model)
    assert random_states() == before
    if isinstance(batch := attempt(data, collate), str):
        assert family not in APART
        print(f"\n{family} {attention}: refused ({batch.split('documents: ')[1][:80]!r})")
        return
    assert_equal_losses(model, batch, expected)
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
    assert_equal_losses(model.train(), batch, alone(model))
    for other in set(ATTENTIONS) - {attention}:  # as if it were changed after ModelInputs was made
        try:
            model.eval().set_attn_implementation(other)
            torch.testing.assert_close(alone(model), expected, atol=5e-5, rtol=0)
        except Exception:  # the model cannot change to it, packed or not
            assert family not in APART
            continue
        if isinstance(batch := attempt(data, collate), str):
            assert family not in APART and "has changed since" in batch
        else:
            assert_equal_losses(model, batch, expected)
    print(f"\n{family} {attention}: equal")


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", FLASH])
def test_gradients_are_those_of_the_documents_alone(data, attention, flatten):
    model = tiny("llama", attention).train()
    model.gradient_checkpointing_enable()
    batch = packed(data, sp.text.ModelInputs(model, flatten=flatten))

    found, expected = (
        torch.autograd.grad(loss, list(model.parameters()))
        for loss in (model(**batch).loss, alone(model).mean())
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("family", "is_apart"), [("llama", True), ("bloom", False)])
def test_a_large_model_needs_no_weights(data, family, is_apart):
    config = transformers.AutoConfig.for_model(family, hidden_size=4096, num_hidden_layers=8)
    with torch.device("meta"):
        collate = sp.text.ModelInputs(transformers.AutoModelForCausalLM.from_config(config))

    if is_apart:
        assert_equal_losses(model := tiny(family), packed(data, collate), alone(model))
    else:
        with pytest.raises(sp.ShardpipeError, match=r"BloomForCausalLM .* outputs differ"):
            packed(data, collate)


@pytest.mark.parametrize("family", ["llama", "falcon"])
def test_the_model_is_neither_run_nor_kept(family):
    model, calls = tiny(family).train(), []
    model.base_model.register_forward_pre_hook(lambda *_: calls.append(1))
    config, reference = copy.deepcopy(model.config), weakref.ref(model)
    collate = sp.text.ModelInputs(model)

    assert not calls and model.training and model.config == config
    del model
    gc.collect()
    assert reference() is None and b"transformers" not in pickle.dumps(collate)


@pytest.mark.parametrize("wrapper", ["compiled", "distributed", "both", "peft"])
def test_wrappers_are_seen_through(data, tmp_path, wrapper, request):
    def wrap(model):
        if wrapper == "peft":
            peft = pytest.importorskip("peft")
            return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
        if wrapper != "compiled":
            model = torch.nn.parallel.DistributedDataParallel(model)
        return model if wrapper == "distributed" else torch.compile(model, backend="eager")

    if wrapper in ("distributed", "both"):
        store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        request.addfinalizer(torch.distributed.destroy_process_group)
    batch = packed(data, sp.text.ModelInputs(wrap(model := tiny("llama", FLASH))))

    assert_equal_losses(model, batch, alone(model))
    with pytest.raises(sp.ShardpipeError, match="BloomForCausalLM cannot"):
        packed(data, sp.text.ModelInputs(wrap(tiny("bloom", "eager"))))


class Smear(torch.nn.Module):
    """Adds to each token the one before it, unless `seq_idx` has them in different documents."""

    seq_idx = None

    def forward(self, states):
        before = torch.nn.functional.pad(states, (0, 0, 1, -1))
        if self.seq_idx is not None:
            before = before * (self.seq_idx == self.seq_idx.roll(1, 1))[..., None]
        return states + before


class Smeared(transformers.LlamaForCausalLM):
    """A family that `transformers` does not have."""

    def __init__(self, config):
        super().__init__(config)
        self.model.norm = Smear()

    def forward(self, *arguments, seq_idx=None, **options):
        self.model.norm.seq_idx = seq_idx
        return super().forward(*arguments, **options)


def test_an_unknown_family_gets_the_layout_that_its_layers_need(data):
    model = Smeared(tiny("llama").config).eval()
    batch = packed(data, sp.text.ModelInputs(model))

    assert batch["input_ids"].shape == (1, sum(map(len, DOCUMENTS)))
    assert_equal_losses(model, batch, alone(model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_that_was_put_in_by_hand_is_checked_too(data, dtype):
    class Double(torch.nn.Module):
        def forward(self, states):
            return 2 * states

    model = tiny("llama").to(dtype).train()
    model.model.layers[0].eval()
    modes = [each.training for each in model.modules()]
    model.model.norm = Double()
    assert len(packed(data, sp.text.ModelInputs(model))["input_ids"]) == 3
    assert [each.training for each in model.modules()] == modes

    model.model.norm = Smear()
    with pytest.raises(sp.ShardpipeError, match="outputs differ"):
        packed(data, sp.text.ModelInputs(model))
    with pytest.raises(sp.ShardpipeError, match="has no weights"):
        packed(data, sp.text.ModelInputs(model.to("meta")))
