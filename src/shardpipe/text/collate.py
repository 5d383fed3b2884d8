"""Batches that Hugging Face models take as keyword arguments."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from shardpipe.dataset.sample import IGNORED_LABEL
from shardpipe.errors import UsageError
from shardpipe.stream import memory
from shardpipe.stream.collate import Collate

#: Losses take no other types.
_LABEL_TYPES = {torch.float64: torch.float32, torch.bool: torch.int64, torch.int32: torch.int64}


class ModelInputs(Collate):
    """Collate to `input_ids`, `attention_mask` and `labels`, for `model(**batch)`.

    Labels are the data's `labels` or `label`, padded with -100. Data that has neither gets its ids
    as labels, as causal language models take them. `token_type_ids` and `position_ids` are passed
    on if the data has them; `keep` names further keys, such as `__filler__`.
    """

    def __init__(self, *, keep: Iterable[str] = ()) -> None:
        super().__init__(pad={"labels": IGNORED_LABEL, "label": IGNORED_LABEL})
        self._keep = [keep] if isinstance(keep, str) else list(keep)

    def __call__(self, samples: Any) -> dict[str, Any]:
        batch = super().__call__(samples)
        for name in ("input_ids", "input_ids_lengths", *self._keep):
            if name not in batch:
                raise UsageError(f"ModelInputs needs {name!r}, but the batch has {list(batch)}.")
        ids = batch["input_ids"].long()
        mask = batch.get("attention_mask")
        if mask is None:
            mask, lengths = memory.empty(ids.shape, torch.int64), batch["input_ids_lengths"].numpy()
            np.less(np.arange(ids.shape[1]), lengths[:, None], out=mask.numpy())
        elif not torch.equal(
            batch.get("attention_mask_lengths", batch["input_ids_lengths"]),
            batch["input_ids_lengths"],
        ):
            raise UsageError(
                "attention_mask and input_ids differ in length. Cut both alike, or leave the mask "
                "out with select_fields()."
            )
        labels = batch.get("labels", batch.get("label"))
        if labels is None:
            labels = ids.masked_fill(mask == 0, IGNORED_LABEL)
        elif not isinstance(labels, torch.Tensor):
            raise UsageError("The labels are not numbers. Map them to numbers in a transform.")
        elif labels.dtype in _LABEL_TYPES:
            labels = labels.to(_LABEL_TYPES[labels.dtype])
        others = ("token_type_ids", "position_ids", *self._keep)
        passed = {name: batch[name] for name in others if name in batch}
        return {**passed, "input_ids": ids, "attention_mask": mask, "labels": labels}
