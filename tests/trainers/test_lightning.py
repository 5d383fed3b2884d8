"""Lightning in one process, resumed from each kind of checkpoint with no callback of the user's."""

import contextlib
import copy
import importlib
import pickle
from importlib.metadata import entry_points

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp
from tests.helpers import numbered
from tests.trainers.runs import Interrupted, Model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

PACKAGES = ["lightning.pytorch", "pytorch_lightning"]
STEPS, EPOCHS = 3, 4
LIMITS = {"max_steps": {"max_steps": STEPS * EPOCHS}, "max_epochs": {"max_epochs": EPOCHS}}
SAVES = {"steps": {"every_n_train_steps": 1}, "epoch end": {"save_on_train_epoch_end": True}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("data"), 4 * STEPS)


def run(folder, data, lives, limit, save, *, stop=False, validate=False, package=PACKAGES[0]):
    """Take so many steps in each start, then finish. Return the batches with their epochs."""
    L, seen, epochs = importlib.import_module(package), [], []

    class Module(L.LightningModule):
        def __init__(self, steps):
            super().__init__()
            self.model = Model(seen, steps)

        def training_step(self, batch):
            loss = self.model(batch["input_ids"])
            epochs.append(self.current_epoch)
            self.trainer.should_stop = stop and not self.model.steps
            return loss

        def validation_step(self, batch):
            pass

        def configure_callbacks(self):  # which replace the trainer's of the same classes
            return [L.callbacks.LambdaCallback()]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    for steps in [*lives, float("inf")]:
        saver = L.callbacks.ModelCheckpoint(
            folder, save_last=True, enable_version_counter=False, **save
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(accelerator="cpu", callbacks=[saver], **limit, **quiet)
        loader = sp.Loader(sp.Stream(data, batch_size=4, shuffle=True), num_workers=0)
        held_out = sp.Loader(sp.Stream(data, batch_size=12), num_workers=0) if validate else None
        module = Module(steps)
        with contextlib.suppress(Interrupted):
            trainer.fit(module, loader, held_out, ckpt_path="last")
    return list(zip(epochs, seen, strict=True))


def unbroken(data):
    loader = sp.Loader(sp.Stream(data, batch_size=4, shuffle=True), num_workers=0)
    return [(epoch, batch["number"].tolist()) for epoch in range(EPOCHS) for batch in loader]


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("limit", LIMITS)
def test_every_limit_resumes_from_every_checkpoint(tmp_path, data, limit, save, validate):
    lives = [3, 1, 2, 4] if save == "steps" else [3, 6]
    batches = run(tmp_path, data, lives, LIMITS[limit], SAVES[save], validate=validate)

    assert batches == unbroken(data)


@pytest.mark.parametrize(("limit", "package"), [*zip(LIMITS, PACKAGES, strict=True)])
def test_a_run_stopped_within_an_epoch_goes_on_there(tmp_path, data, limit, package):
    options = {"stop": True, "package": package}
    batches = run(tmp_path, data, [2, 1, 4], LIMITS[limit], SAVES["epoch end"], **options)

    assert batches == unbroken(data)


def fit(folder, loader, seen, *, fail_at=None, resume=False, held_out=None, **options):
    """Train, with a checkpoint on an exception or at the end. Keep only what the optimizer took."""
    L, pending = importlib.import_module(PACKAGES[0]), []

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            if len(seen) + len(pending) == fail_at:
                raise Interrupted
            pending.append(batch["number"].tolist())
            return self.weight.sum()

        def train_dataloader(self):
            return loader() if callable(loader) else loader

        def validation_step(self, batch):
            seen.append(batch["__key__"])

        def on_before_optimizer_step(self, _):
            seen.extend(pending)
            pending.clear()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saver = L.callbacks.OnExceptionCheckpoint(folder, "run")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        accelerator="cpu", callbacks=[saver], default_root_dir=folder, **quiet, **options
    )
    with contextlib.suppress(Interrupted):
        trainer.fit(Module(), None, held_out, ckpt_path=folder / "run.ckpt" if resume else None)
        trainer.save_checkpoint(folder / "run.ckpt")


def shuffled(data, batch_size):
    return sp.Loader(sp.Stream(data, batch_size=batch_size, shuffle=True), num_workers=0)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_batches_that_failed_or_were_only_accumulated_are_trained_on(tmp_path, data, accumulate):
    seen, options = [], {"max_epochs": EPOCHS, "accumulate_grad_batches": accumulate}
    for start, step in enumerate([0, 1, 2, 3, 5, 5, 10, None]):
        fit(tmp_path, shuffled(data, 4), seen, fail_at=step, resume=start > 0, **options)

    assert seen == [numbers for _, numbers in unbroken(data)]


@pytest.mark.parametrize(("before", "after", "steps"), [(1, 4, 5), (4, 1, 1), (2, 12, 5)])
def test_an_epoch_is_finished_at_another_batch_size(tmp_path, data, before, after, steps):
    seen = []
    fit(tmp_path, shuffled(data, before), seen, max_steps=steps)
    fit(tmp_path, shuffled(data, after), seen, resume=True, max_epochs=2)
    numbers = [number for batch in seen for number in batch]

    assert sorted(numbers[:12]) == sorted(numbers[12:]) == list(range(12))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stock_dataloader_gets_its_epochs_and_whole_validations(tmp_path, data, workers):
    def stock():
        return DataLoader(sp.Stream(data, batch_size=4, shuffle=True), None, num_workers=workers)

    seen, options = [], {"reload_dataloaders_every_n_epochs": 1, "limit_train_batches": 2}
    fit(tmp_path, stock, seen, max_epochs=2, held_out=stock(), **options)
    epochs = [numbers for _, numbers in unbroken(data)]
    validation = [[f"s{n}" for n in numbers] for numbers in epochs[:3]]

    assert seen == validation[:2] + epochs[:2] + validation + epochs[3:5] + validation


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [{"fail_at": 2}, {"fail_at": 3}, {"max_steps": 3}], ids=str)
def test_a_stateful_dataloader_resumes_exactly_or_is_refused(
    tmp_path, data, workers, stop, request
):
    class Stateful(StatefulDataLoader):
        def __iter__(self):
            batches = super().__iter__()
            if workers:  # the garbage collector would wait 5 s for each, in a later test
                request.addfinalizer(batches._shutdown_workers)
            return batches

    def stateful():
        stream = sp.Stream(data, batch_size=4, shuffle=True)
        return Stateful(stream, None, num_workers=workers)

    seen = []
    fit(tmp_path, stateful(), seen, max_epochs=EPOCHS, **stop)
    try:
        fit(tmp_path, stateful(), seen, resume=True, max_epochs=EPOCHS)
    except sp.ShardpipeError:
        assert workers and len(seen) == STEPS  # they had begun before Lightning chose the epoch
    else:
        assert seen == [numbers for _, numbers in unbroken(data)]


def test_a_stock_dataloader_that_would_repeat_samples_is_refused(tmp_path, data):
    def stock():
        return DataLoader(sp.Stream(data, batch_size=4, shuffle=True), None)

    fit(tmp_path, stock(), [], max_steps=4)
    with pytest.raises(sp.ShardpipeError, match=r"Train on shardpipe.Loader"):
        fit(tmp_path, stock(), [], resume=True, max_steps=9)

    seen, numbers = [], data.select_fields(["number"])
    fit(tmp_path, DataLoader(numbers, batch_sampler=[[0], [1]]), seen, resume=True, max_steps=6)
    assert len(seen) == 1


@pytest.mark.parametrize("package", PACKAGES)
def test_the_callback_survives_spawning_and_leaves_other_checkpoints_alone(package):
    (entry,) = entry_points(group=f"{package}.callbacks_factory", name="shardpipe")
    callback = pickle.loads(pickle.dumps(entry.load()()))
    loop = {
        "state_dict": {"combined_loader": [{"step": 0}, None]},
        "epoch_loop.batch_progress": {"is_last_batch": True},
    }
    for checkpoint in ({"state_dict": {}}, {"loops": None}, {"loops": {"fit_loop": loop}}):
        before = copy.deepcopy(checkpoint)
        callback.on_load_checkpoint(None, None, checkpoint)
        assert checkpoint == before
