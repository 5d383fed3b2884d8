"""The batches of BERT-KPE's five keyphrase models."""

from typing import Any, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from shardpipe.dataset.dataset import Dataset, view_of
from shardpipe.dataset.reading import Allocate
from shardpipe.errors import UsageError
from shardpipe.recipes.options import StreamOptions
from shardpipe.stream.collate import Collate
from shardpipe.stream.options import whole_number
from shardpipe.stream.stream import Stream


def bert_kpe(
    data: Dataset,
    *,
    train: bool,
    batch_size: int,
    hidden_size: int = 768,
    seed: int = 0,
    **stream_options: Unpack[StreamOptions],
) -> Stream:
    """Return the tuples of the model class that `convert keyphrase` made the data for.

    Args:
        data: A dataset from `shardpipe convert keyphrase`.
        train: True gives labels, shuffles, and shares the data among the ranks. False keeps the
            order, and gives every rank all of it unless `rank` or `world_size` is passed.
        batch_size: The most documents in a batch.
        hidden_size: The last axis of `valid_output`: the width of the encoder.
        seed: Decides the order of training.
        stream_options: Passed on to `Stream`.
    """
    model_class, widest = _made_for(data, train=train)
    if not train and all(stream_options.get(name) is None for name in ("rank", "world_size")):
        stream_options["rank"], stream_options["world_size"] = 0, 1
    collate = _Tuples(model_class, widest, whole_number("hidden_size", hidden_size, 0), train=train)
    return Stream(
        data,
        batch_size=whole_number("batch_size", batch_size, 1),
        shuffle=train,
        seed=seed,
        collate_fn=collate,
        **stream_options,
    )


def _made_for(data: Dataset, *, train: bool) -> tuple[str, int]:
    """Return the model class and the longest phrase that all parts of the data were made for."""
    found = set()
    for part in view_of(data).parts:
        folder, manifest = part.store.folder, part.store.manifest
        options = manifest.info.get("keyphrase")
        if not isinstance(options, dict):
            raise UsageError(
                f"{folder} has no keyphrase features. Make them with `shardpipe convert keyphrase`."
            )
        if train and options["mode"] != "train":
            raise UsageError(
                f"{folder} was converted with --mode {options['mode']}, so it has no labels. Pass "
                "train=False, or convert it with --mode train."
            )
        if lost := [n for n, f in manifest.fields.items() if not (f.optional or n in part.fields)]:
            raise UsageError(f"bert_kpe needs the fields {lost}. Leave select_fields() out.")
        found.add((options["model_class"], options["max_phrase_words"]))
    if len(found) > 1:
        raise UsageError(
            f"The datasets differ in --model-class or --max-phrase-words: {sorted(found)}. Convert "
            "them with the same options."
        )
    return found.pop()


class _Tuples(Collate):
    def __init__(self, model_class: str, widest: int, hidden_size: int, *, train: bool) -> None:
        super().__init__()
        self._class, self._widest, self._hidden_size = model_class, widest, hidden_size
        self._train = train

    def _finish(self, batch: dict[str, Any], allocate: Allocate) -> tuple[Any, ...]:
        """Make all but the two items that can take hundreds of megabytes."""
        words = batch["valid_ids"].numpy().sum(axis=1)
        if self._class in ("bert2span", "bert2tag"):
            mask, labels, counts = self._by_word(batch, words)
        elif self._class == "bert2chunk":
            mask, labels, counts = self._by_gram(batch, words)
        else:
            mask, labels, counts = self._by_phrase(batch, words)
        head = batch["input_ids"], _ones(batch["input_ids_lengths"].numpy()), batch["valid_ids"]
        tail = *(labels if self._train else [counts.tolist()]), batch["__index__"].tolist()
        return head, mask, tail, int(words.max()), int(counts.max())

    def _on_device(self, batch: Any, allocate: Allocate) -> tuple[Any, ...]:
        head, mask, tail, most_words, most_phrases = batch
        shape = (len(mask), most_words, self._hidden_size)
        if mask.is_cpu:
            scratch = _scratch(shape, allocate)
        else:
            scratch = mask.new_zeros(shape, dtype=torch.float32)
        if self._class in ("bert2rank", "bert2joint"):
            mask = _phrase_mask(mask, most_phrases, allocate)
        return *head, *((scratch, mask) if self._class == "bert2span" else (mask, scratch)), *tail

    # Each returns a mask (or mention ids), the labels for training, and the counts for testing.

    def _by_word(self, batch: dict[str, Any], words: NDArray[Any]) -> tuple[Any, list[Any], Any]:
        mask, labels = _ones(words), []
        if self._train and self._class == "bert2tag":
            labels = [batch["tags"]]
        elif self._train:
            starts = np.zeros(mask.shape, np.int64)
            rows, first, _ = _spans(batch)
            starts[rows, first] = 1
            ends = batch["spans"][:, :, 1].clone(memory_format=torch.contiguous_format)
            labels = [torch.from_numpy(starts), ends, _ones(batch["spans_lengths"].numpy())]
        return mask, labels, words

    def _by_gram(self, batch: dict[str, Any], words: NDArray[Any]) -> tuple[Any, list[Any], Any]:
        inside, blocks = self._grams(words)
        labels = np.zeros(inside.shape, np.int64)
        if self._train:
            rows, first, last = _spans(batch)
            labels[rows, blocks[last - first] + first] = 1
        return torch.from_numpy(inside.astype(np.int64)), [torch.from_numpy(labels)], words

    def _by_phrase(self, batch: dict[str, Any], words: NDArray[Any]) -> tuple[Any, list[Any], Any]:
        inside, _ = self._grams(words)
        stored, mentions = batch["mention_ids"].numpy(), np.full(inside.shape, -1, np.int64)
        mentions[inside] = stored[stored >= 0]
        labels = [batch["rank_labels"]] if self._train else []
        if self._train and self._class == "bert2joint":
            labels += [batch["chunk_labels"], torch.from_numpy(mentions)]
        return torch.from_numpy(mentions), labels, stored.max(axis=1) + 1

    def _grams(self, words: NDArray[Any]) -> tuple[NDArray[np.bool_], NDArray[Any]]:
        """Return which n-grams lie within each document, and where each width's block starts."""
        last_words = [np.arange(n, words.max()) for n in range(self._widest)]
        return np.concatenate(last_words) < words[:, None], np.cumsum([0, *map(len, last_words)])


def _ones(counts: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy((np.arange(counts.max()) < counts[:, None]).astype(np.int64))


def _spans(batch: dict[str, Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the document, first word and last word of every span in the batch."""
    rows, places = np.nonzero(_ones(batch["spans_lengths"].numpy()).numpy())
    first, last = batch["spans"].numpy()[rows, places].T
    return rows, first, last


def _phrase_mask(mentions: torch.Tensor, phrases: int, allocate: Allocate) -> torch.Tensor:
    if not mentions.is_cpu:
        return mentions[:, None, :] != torch.arange(phrases, device=mentions.device)[:, None]
    numbers = mentions.numpy()
    rows, grams = np.nonzero(numbers >= 0)
    mask = allocate((len(numbers), phrases, numbers.shape[1]), np.bool_)
    mask.fill(True)  # nearly all are, and filling is faster than comparing
    mask[rows, numbers[rows, grams], grams] = False
    return torch.from_numpy(mask)


def _zeros(shape: tuple[int, ...]) -> torch.Tensor:
    """Unlike `torch.zeros`, this takes pages from the system only as they are written."""
    return torch.from_numpy(np.zeros(shape, np.float32))


class _Scratch(torch.Tensor):
    """Zeros in a worker. Unless written to, they reach the trainer as their shape alone."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._version:
            return self.clone().__reduce_ex__(protocol)
        return _zeros, (tuple(self.shape),)


def _scratch(shape: tuple[int, ...], allocate: Allocate) -> torch.Tensor:
    if allocate is np.empty and get_worker_info() is None:
        return _zeros(shape)
    with torch.inference_mode(False):  # a forked worker inherits the mode, which counts no writes
        return _zeros(shape).as_subclass(_Scratch)
