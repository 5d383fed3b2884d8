"""`TrainerMixin`: Streams as the datasets of Hugging Face's `Trainer`.

`Trainer` derives its position in the data from its step count, and gathers results as if all
batches had one size. The mixin uses the Loader's state as the position, and `Results` to gather.
"""

import importlib
import inspect
import json
import math
from pathlib import Path
from typing import Any
from unittest import mock

from shardpipe.errors import UsageError
from shardpipe.stream.stream import Stream
from shardpipe.trainers.loaders import EvaluationLoader, ModelLoader
from shardpipe.trainers.results import Results

_Trainer: Any = object  # a base with unknown methods, for the type checker

#: The Loader's entry in `trainer_state.json`, where it is written together with the step count.
_STATE = "shardpipe"
#: Keys that models take through `**kwargs`. Without them, packed documents attend to each other.
_UNNAMED = {"use_cache", "position_ids", "shift_labels", "seq_idx"}
_UNNAMED |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
_NEEDED = ("get_resumed_dataloader", "_init_training_state")


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """Let Hugging Face's trainers take Streams as datasets.

    It works with `Trainer` and `Seq2SeqTrainer`, on any number of ranks. List it before the trainer
    among the base classes. Datasets that are not Streams work as before. All of its methods
    override the trainer's, so call `super()` if you override them too.

    Batches:
        The Stream makes them, as dicts, so the trainer's batch sizes and `data_collator` are not
        used. `dataloader_num_workers` is the Loader's `num_workers`, and defaults to 0. The other
        `dataloader_*` arguments are not used. Keys that the model's `forward` does not name are
        left out, unless `remove_unused_columns=False`. A model with `**kwargs` also gets the keys
        that packed rows need. A `text.ModelInputs()` without a model is given the trainer's.

    Resuming:
        `trainer_state.json` holds the Loader's state, in checkpoints and after `save_state()`.
        Every remaining sample comes once, also at another world size, batch size or gradient
        accumulation. Under `num_train_epochs`, the total number of steps is then adjusted.
        A checkpoint without a Loader's state is resumed by its step count, so keep the sizes as
        they were. Such checkpoints come from a subclass that returns a `Loader` from
        `get_train_dataloader` and sets its step in `get_resumed_dataloader`. Without the mixin,
        that subclass still trains, but cannot evaluate on several ranks.

    Evaluating and predicting:
        Every sample counts once, whatever keys your transform and `collate_fn` keep. Skipped and
        damaged samples are absent. For `eval_loss`, each batch's loss is weighted by its labels
        other than -100, or by its samples for CTC and when there are no `labels`. A loss that is a
        mean over those then does not depend on the batch size or world size. With
        `batch_eval_metrics`, `compute_metrics` gets one rank's batch at a time, on the CPU.

    Order of results:
        Predictions and labels are padded with -100, and are in the order of the Stream's data,
        even if it shuffles. A `collate_fn` or `batch_transform` must not reorder a batch's rows.
        Arrays without a row for each sample, as under `ModelInputs(flatten=True)`, stay in the
        order of arrival: step by step, and rank by rank within a step. With
        `eval_do_concat_batches=False`, the results are lists of batches in the order of arrival.

    The mixin needs `transformers` 5.25 or newer. It is tested with 5.27 under
    DistributedDataParallel on CPUs, and has not been run with DeepSpeed or FSDP.

    Raises:
        ShardpipeError: If a Stream does not yield batches as dicts, or a Stream to evaluate has
            `drop_last=True`. Also if a checkpoint is from other data or another seed, unless
            `ignore_data_skip=True`.

    Example:
        >>> class StreamTrainer(sp.trainers.TrainerMixin, Trainer): ...
    """

    _loader: ModelLoader | None = None
    _resumed: tuple[int, Any] | None = None  # the checkpoint's optimizer steps and Loader state
    _before_step: tuple[int, Any] | None = None  # the same, before the latest step took its batches

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        bases = cls.__mro__[: cls.__mro__.index(TrainerMixin)]
        if any(base.__module__ == "transformers.trainer" for base in bases):
            raise UsageError(
                f"{cls.__name__} lists TrainerMixin after the trainer, where it has no effect. "
                f"Write class {cls.__name__}(sp.trainers.TrainerMixin, Trainer)."
            )

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        """Train, resuming from the checkpoint's Loader state."""
        self._loader = self._resumed = self._before_step = None
        if isinstance(self.train_dataset, Stream):
            if not all(hasattr(super(TrainerMixin, self), name) for name in _NEEDED):
                raise UsageError(
                    f"TrainerMixin resumes through Trainer's {' and '.join(_NEEDED)}, and this "
                    "version of transformers lacks one. Install transformers 5.25 or newer."
                )
            self._resumed = _saved(resume_from_checkpoint, self.args)
        try:
            return super().train(resume_from_checkpoint, *others, **options)
        finally:
            if self._loader is not None:
                self._loader.close()

    def get_train_dataloader(self) -> Any:
        """Return a Loader of the training Stream."""
        if not isinstance(self.train_dataset, Stream):
            return super().get_train_dataloader()
        device = self.args.device if self.args.device.type == "cuda" else None
        return self._new_loader(ModelLoader, self.train_dataset, device=device)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return a Loader of the evaluation Stream."""
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data := self.eval_dataset[data] if isinstance(data, str) else data, Stream):
            return self._new_loader(EvaluationLoader, data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return a Loader of the Stream to predict."""
        if isinstance(test_dataset, Stream):
            return self._new_loader(EvaluationLoader, test_dataset)
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> Any:
        """Count the samples of an epoch on all ranks."""
        if isinstance(dataloader, ModelLoader):
            return dataloader.schedule.planner.size
        return super().num_examples(dataloader)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Restore the Loader, and count the remaining steps."""
        values = super().set_initial_training_values(args, dataloader)
        if not isinstance(dataloader, ModelLoader):
            self._resumed = None
            return values
        self._loader = dataloader
        if self._resumed is None:
            return values
        (epochs, per_epoch, *others, max_steps), (taken, state) = values, self._resumed
        dataloader.load_state_dict(state)
        # Too few samples may remain for a larger batch, and Trainer stops at an empty epoch.
        if not dataloader.steps_left():
            dataloader.set_epoch(dataloader.epoch + 1)
        left = math.ceil(dataloader.steps_left() / args.gradient_accumulation_steps)
        surplus = taken + left - (dataloader.epoch + 1) * per_epoch  # 0 unless the sizes changed
        if args.max_steps > 0:
            epochs = math.ceil((max_steps - surplus) / per_epoch)
        else:
            max_steps += surplus
        if taken >= max_steps:  # Trainer would take one more step before it noticed
            epochs = dataloader.epoch
        return epochs, per_epoch, *others, max_steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return the Loader where it resumes: after `num_batches`, if the checkpoint has no state."""
        if not isinstance(dataloader, ModelLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        if self._resumed is None:
            dataloader.set_epoch(int(self.state.epoch), step=num_batches)
        return dataloader

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        """Take the batches of one optimizer step."""
        if self._loader is not None:
            self._before_step = self.state.global_step, self._loader.state_dict()
        return super().get_batch_samples(*arguments, **options)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Evaluate or predict, with every sample counted once."""
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(*arguments)
        results = Results(self, dataloader, predicting=description == "Prediction")
        patch = mock.patch.multiple
        # Averaged across ranks, the tokens of a filler would count in the others' losses.
        settings = patch(self.args, average_tokens_across_devices=False, include_for_metrics=[])
        with dataloader, patch(self, prediction_step=results.step), settings:
            output = super().evaluation_loop(*arguments)
        return results.output(output.metrics, metric_key_prefix)

    def save_state(self) -> None:
        """Write `trainer_state.json`, with the Loader's present state."""
        self._note_place()
        super().save_state()

    def _new_loader(self, kind: type[ModelLoader], stream: Stream, **options: Any) -> ModelLoader:
        collate = stream._pipeline.stages.collate  # noqa: SLF001
        if collate and (supply := getattr(collate.function, "_supply", None)):
            supply(self.model)
        keys = None
        if self.args.remove_unused_columns:
            self._set_signature_columns_if_needed()
            # Trainer lists these two for its own collator, which renames them.
            keys = {*self._signature_columns} - {"label", "label_ids"} | {*self.label_names}
            if inspect.getfullargspec(inspect.unwrap(self.model.forward)).varkw:
                keys |= _UNNAMED
        return kind(stream, keys, num_workers=self.args.dataloader_num_workers, **options)

    def _init_training_state(self, *arguments: Any, **options: Any) -> Any:
        """Return the epoch to start in, and how many of its batches count as done."""
        counted = super()._init_training_state(*arguments, **options)
        if self._loader is None or self._resumed is None:
            return counted
        done = max(len(self._loader) - self._loader.steps_left(), 0)
        return self._loader.epoch, done - done % self.args.gradient_accumulation_steps

    def _run_epoch(self, **options: Any) -> None:
        """Run all that is left of a resumed epoch. At new sizes, that can exceed `len(loader)`."""
        if self._loader and self._resumed and options["epoch"] == options["epochs_trained"]:
            batches = options["steps_trained_in_current_epoch"] + self._loader.steps_left()
            steps = math.ceil(batches / self.args.gradient_accumulation_steps)
            options.update(steps_in_epoch=batches, num_update_steps_per_epoch=steps)
        super()._run_epoch(**options)

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(_STATE, None)  # or Trainer looks for such a callback
        super()._load_callback_state()

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        self._note_place()
        super()._save_checkpoint(*arguments, **options)

    def _note_place(self) -> None:
        if self._loader is not None:
            # If saved within a step, as on SIGTERM, the step's batches must be trained on again.
            step, state = self._before_step or (None, None)
            if step != self.state.global_step:
                state = self._loader.state_dict()
            self.state.stateful_callbacks[_STATE] = state


def _saved(checkpoint: Any, args: Any) -> tuple[int, Any] | None:
    """Return a checkpoint's optimizer steps and Loader state, if it has one that is to be used."""
    if checkpoint is True:
        utilities = importlib.import_module("transformers.trainer_utils")
        checkpoint = utilities.get_last_checkpoint(args.output_dir)
    file = Path(checkpoint, "trainer_state.json") if checkpoint else None
    if file is None or not file.is_file() or args.ignore_data_skip:  # Trainer reports a missing one
        return None
    saved = json.loads(file.read_text())
    state = saved.get("stateful_callbacks", {}).get(_STATE)
    return None if state is None else (saved["global_step"], state)
