"""The batches of BERT-KPE's five keyphrase models."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.errors import UsageError
from shardpipe.options import whole_number
from shardpipe.reading.dataset import Dataset, view_of
from shardpipe.recipes.options import StreamOptions
from shardpipe.stream import memory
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
    """Stream the batches of a BERT-KPE model.

    A batch is the tuple of the model class that `convert keyphrase` made the data for.

    Every tuple begins with `input_ids, input_mask, valid_ids` and ends with `ids`. Between them:

        class       always                     train=True                 train=False
        bert2span   valid_output, word_mask    starts, ends, end_mask     word_counts
        bert2tag    word_mask, valid_output    tags                       word_counts
        bert2chunk  gram_mask, valid_output    gram_labels                word_counts
        bert2rank   phrase_mask, valid_output  rank_labels                phrase_counts
        bert2joint  phrase_mask, valid_output  rank_labels, chunk_labels, phrase_counts
                                               mention_ids

    Below, L, W and P are the batch's most tokens, words and candidate phrases. The axis G has a
    block for each phrase width: W single words, W - 1 pairs, and so on. Tensors are int64 and
    padded with 0 unless stated.

        input_ids [B, L]: The ids with their special tokens, padded with the tokenizer's padding id.
        input_mask [B, L]: 1 on the real tokens.
        valid_ids [B, L]: 1 on each word's first token.
        valid_output [B, W, hidden_size]: float32 zeros for the model to write to.
        word_mask [B, W], gram_mask [B, G]: 1 within the document.
        starts [B, W]: 1 where a keyphrase starts.
        ends, end_mask [B, spans]: The last word of the phrase at each start, and 1 on those.
        tags [B, W]: 0 outside, 1 begin, 2 inside, 3 end, 4 single word.
        gram_labels [B, G]: 1 where the n-gram is a keyphrase.
        mention_ids [B, G]: Each n-gram's place in `phrase_list`, or -1 outside the document.
        phrase_mask [B, P, G]: bool, False where the n-gram is that phrase.
        rank_labels [B, P]: 1 for keyphrases, and -1 for other candidates.
        chunk_labels [B, G]: 0 or 1 for each n-gram, without gaps between the blocks, and then -1.
        word_counts, phrase_counts: Lists of each document's number of words and of candidates.
        ids: A list of the documents' positions in the opened dataset, also if `data` is a view.

    `valid_output` is neither filled nor copied between processes: the system supplies zeros as they
    are touched. A `Loader` with a `device` makes it there, and also `phrase_mask`, which can take
    6.5 MB per document.

    The dataset also has the fields `doc_words`, which ends at `--max-token`, `phrase_list` (for
    bert2rank and bert2joint) and `keyphrases` (if the source has them). They are read only if you
    ask for them with `select_fields`.

    Args:
        data: A dataset from `shardpipe convert keyphrase`.
        train: True gives labels, shuffles, and shares the data among the ranks. False keeps the
            order, and gives every rank all of it unless `rank` or `world_size` is passed.
        batch_size: The most documents in a batch.
        hidden_size: The last axis of `valid_output`: the width of the encoder.
        seed: Decides the order of training.
        stream_options: Passed on to `Stream`.

    Raises:
        ShardpipeError: If the data has no keyphrase features, or no labels for training.
    """
    model_class, widest = _made_for(data, train=train)
    if not train and all(stream_options.get(name) is None for name in ("rank", "world_size")):
        stream_options["rank"], stream_options["world_size"] = 0, 1
    return Stream(
        data,
        batch_size=whole_number("batch_size", batch_size, 1),
        shuffle=train,
        seed=seed,
        batch_transform=_SmallItems(model_class, widest, train=train),
        device_transform=_LargeItems(model_class, whole_number("hidden_size", hidden_size, 0)),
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


class _SmallItems:
    """Make all of a model's tuple but the two items that can take hundreds of megabytes."""

    def __init__(self, model_class: str, widest: int, *, train: bool) -> None:
        self._class, self._widest, self._train = model_class, widest, train

    def __call__(self, batch: dict[str, Any]) -> tuple[Any, ...]:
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


@dataclass(frozen=True)
class _LargeItems:
    """Add `valid_output` and `phrase_mask`, on the device that the batch is on."""

    model_class: str
    hidden_size: int

    def __call__(self, batch: tuple[Any, ...]) -> tuple[Any, ...]:
        head, mask, tail, most_words, most_phrases = batch
        output = memory.zeros((len(mask), most_words, self.hidden_size), mask.device)
        if self.model_class in ("bert2rank", "bert2joint"):
            mask = _phrase_mask(mask, most_phrases)
        return (
            *head,
            *((output, mask) if self.model_class == "bert2span" else (mask, output)),
            *tail,
        )


def _ones(counts: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy((np.arange(counts.max()) < counts[:, None]).astype(np.int64))


def _spans(batch: dict[str, Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the document, first word and last word of every span in the batch."""
    rows, places = np.nonzero(_ones(batch["spans_lengths"].numpy()).numpy())
    first, last = batch["spans"].numpy()[rows, places].T
    return rows, first, last


def _phrase_mask(mentions: torch.Tensor, phrases: int) -> torch.Tensor:
    if not mentions.is_cpu:
        return mentions[:, None, :] != torch.arange(phrases, device=mentions.device)[:, None]
    numbers = mentions.numpy()
    rows, grams = np.nonzero(numbers >= 0)
    mask = memory.empty((len(numbers), phrases, numbers.shape[1]), torch.bool)
    mask.numpy().fill(True)  # nearly all are, and filling is faster than comparing
    mask.numpy()[rows, numbers[rows, grams], grams] = False
    return mask
