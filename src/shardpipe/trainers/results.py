"""Gather a Hugging Face trainer's evaluation results from all ranks, and compute the metrics."""

import importlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.errors import UsageError
from shardpipe.reading.sample import IGNORED_LABEL
from shardpipe.stream.gathering import exchange
from shardpipe.trainers.loaders import EvaluationLoader


class Results:
    """Collects each step's results from all ranks, and computes the metrics as `Trainer` does."""

    def __init__(self, trainer: Any, loader: EvaluationLoader, *, predicting: bool) -> None:
        self._utilities = importlib.import_module("transformers.trainer_utils")
        container = importlib.import_module("transformers.trainer_pt_utils").EvalLoopContainer
        self._trainer, self._loader = trainer, loader
        self._prediction_step = trainer.prediction_step
        self._included = trainer.args.include_for_metrics
        self._by_batch = trainer.args.batch_eval_metrics
        self._joined = trainer.args.eval_do_concat_batches
        names = ["predictions", "label_ids", "losses", "inputs"]
        if self._by_batch:
            names = names[:2] if predicting else []
        self._kept = {name: container(self._joined, IGNORED_LABEL) for name in names}
        self._positions: list[int] = []
        self._losses: list[tuple[float, int]] = []
        self._latest: dict[str, Any] = {}

    def step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> tuple[None, ...]:
        """Replace `prediction_step`: gather the results here, and return none to the trainer."""
        trainer, schedule, positions = self._trainer, self._loader.schedule, self._loader.positions
        weight = _loss_weight(trainer, inputs.get("labels"), len(positions))
        loss, logits, labels = self._prediction_step(model, inputs, *others, **options)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        values = {"predictions": logits, "label_ids": labels}
        if loss is not None and "loss" in self._included:
            values["losses"] = loss.repeat(len(positions))
        if "inputs" in self._included:
            main = getattr(trainer.model, "main_input_name", "input_ids")
            values["inputs"] = inputs if self._by_batch else inputs[main]
        rank, world_size = schedule.place.find()
        ours = _Part(rank, positions, None if loss is None else float(loss), weight, values)
        parts = {part.rank: part for part in exchange(ours)}  # some may share a data-parallel rank
        if len(parts) != world_size:
            raise UsageError(
                f"The Stream to evaluate is split among {world_size} ranks, but the job has only "
                f"the ranks {sorted(parts)}. Leave the Stream's rank and world_size out."
            )
        for part in parts.values():
            if part.positions:
                self._add(part)
        return None, None, None

    def output(self, metrics: dict[str, Any], prefix: str) -> Any:
        """Return the `EvalLoopOutput`, with the trainer's own metrics among the others."""
        values = {name: kept.get_arrays() for name, kept in self._kept.items()}
        if self._joined:
            values = _ordered(values, np.argsort(self._positions, kind="stable"))
        if self._by_batch:
            found = self._metrics(self._latest, compute_result=True)
        else:
            found = self._metrics(values)
        found = {
            name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": value
            for name, value in self._utilities.denumpify_detensorize(found).items()
        }
        if losses := [pair for pair in self._losses if pair[1]]:
            if self._trainer.args.logging_nan_inf_filter:
                losses = [pair for pair in losses if math.isfinite(pair[0])] or losses
            means, weights = zip(*losses, strict=True)
            found[f"{prefix}_loss"] = float(np.average(means, weights=weights))
        arrays = values.get("predictions"), values.get("label_ids")
        return self._utilities.EvalLoopOutput(*arrays, found | metrics, len(self._positions))

    def _add(self, part: "_Part") -> None:
        self._positions += part.positions
        if part.loss is not None:
            self._losses.append((part.loss, part.weight))
        for name, kept in self._kept.items():
            if part.values.get(name) is not None:
                kept.add(part.values[name])
        if self._by_batch:  # lag by one batch, since it is not yet known which batch is the last
            self._metrics(self._latest, compute_result=False)
            self._latest = part.values

    def _metrics(self, values: dict[str, Any], **options: bool) -> Any:
        compute = self._trainer.compute_metrics
        if compute is None or any(values.get(n) is None for n in ("predictions", "label_ids")):
            return {}
        return compute(self._utilities.EvalPrediction(**values), **options)


class _Part(NamedTuple):
    """One rank's results of one step."""

    rank: int
    positions: list[int]
    loss: float | None
    weight: int
    values: dict[str, Any]  # the arguments of `EvalPrediction`


def _loss_weight(trainer: Any, labels: Any, samples: int) -> int:
    """Return how many terms a batch's loss is the mean of, so that batching changes no result."""
    is_ctc = hasattr(getattr(trainer.model, "config", None), "ctc_loss_reduction")
    if is_ctc or not isinstance(labels, torch.Tensor):
        return samples
    if labels.ndim > 1 and getattr(trainer, "_loss_shifts_labels", False):
        labels = labels[..., 1:]
    return int((labels != IGNORED_LABEL).sum())


def _ordered(values: Any, order: NDArray[np.intp]) -> Any:
    """Reorder each array that has a row for each sample."""
    if isinstance(values, Mapping):
        return {name: _ordered(each, order) for name, each in values.items()}
    if isinstance(values, list | tuple):
        return type(values)(_ordered(each, order) for each in values)
    return values[order] if np.shape(values)[:1] == (len(order),) else values
