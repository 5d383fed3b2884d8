"""Find out which fields a model takes, and which layout keeps documents apart in it.

Whether documents stay apart depends on a family's code, its attention implementation and the version
of `transformers`, and no flag tells. So four short documents are run packed and alone.
"""

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from shardpipe.dataset import calls
from shardpipe.errors import UsageError
from shardpipe.text.layouts import HINTS, Layout
from shardpipe.text.replica import Replica

_USUAL = frozenset({"token_type_ids", "position_ids", "pixel_values"})
_WRAPPERS = ("torch.", "peft.", "deepspeed.")
_INNER = ("module", "_orig_mod", "base_model", "model")  # where wrappers keep their model
_LENGTH = 7  # of a trial's documents; a prime, so that they do not line up with a layer's blocks
_OWN = "ModelInputs(model=None) if your own code keeps documents apart by position_ids"


class Watch:
    """Notices a change to FlashAttention, which in older families drops the documents' edges."""

    def __init__(self, config: Any = None) -> None:
        is_watched = config is not None and "flash" not in _attention(config)
        self._config = weakref.ref(config) if is_watched else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, ()

    def check(self) -> None:
        """Raise if the model has changed in this process."""
        if self._config and (config := self._config()) and "flash" in _attention(config):
            raise UsageError(
                "The model has changed to FlashAttention since ModelInputs checked it, and may now "
                "mix the documents of a row. Make ModelInputs(model) after the change."
            )


class Needs(NamedTuple):
    """All that is kept of a model."""

    fields: frozenset[str]
    layout: Layout | str  # for rows with several documents, or the reason why they are refused
    watch: Watch = Watch()


def needs_of(model: Any, flatten: bool) -> Needs:
    """Examine a model. None stands for the user's own, and `...` for one that was not given."""
    if model is None:
        return Needs(_USUAL, Layout(flatten, HINTS if flatten else frozenset({"use_cache"})))
    if model is ...:
        return Needs(
            _USUAL,
            "These rows hold several documents, and what keeps them apart depends on the model. "
            f"Write ModelInputs(model), or {_OWN}.",
        )
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"model is a {type(model).__name__}. Pass the model itself, or None.")
    *wrappers, model = _unwrapped(model)
    fields, is_open = _arguments(model)
    layout: Layout | str
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        return Needs(
            fields | _USUAL if is_open else fields,
            f"These rows hold several documents, and {type(model).__name__} is not a transformers "
            f"model. If it hands the whole batch to one, give ModelInputs that one. Or write {_OWN}.",
        )
    if model.config.is_encoder_decoder:
        layout = "it has an encoder and a decoder"
    elif any(_adds_prompt(each) for each in wrappers):
        layout = "PEFT puts its learned prompt before a row's first document only"
    else:
        with torch.random.fork_rng([]), calls.one_thread(), torch.no_grad(), torch.device("cpu"):
            layout = _safe_layout(model, HINTS if is_open else HINTS & fields, flatten)
    if isinstance(layout, str):
        layout = (
            f"{type(model).__name__} cannot be given rows with several documents: {layout}. Batch "
            f"the documents by max_batch_length, without pack() or flatten=True. Or write {_OWN}."
        )
    elif not getattr(model, "_supports_attention_backend", False):
        return Needs(fields, layout, Watch(model.config))
    return Needs(fields, layout)


def _unwrapped(model: Any) -> Iterator[Any]:
    """Yield the wrappers from the outermost inwards, and then the model."""
    while True:
        yield model
        inner = [child for name, child in model.named_children() if name in _INNER]
        # FSDP makes a subclass of the model's own class, which still defines `forward`.
        if not inner or not _forwards(model)[0].__module__.startswith(_WRAPPERS):
            return
        model = inner[0]


def _forwards(model: Any) -> list[Any]:
    return [kind for kind in type(model).__mro__ if "forward" in vars(kind)]


def _adds_prompt(wrapper: Any) -> bool:
    return any(each.is_prompt_learning for each in getattr(wrapper, "peft_config", {}).values())


def _arguments(model: Any) -> tuple[frozenset[str], bool]:
    """Return the names that `forward` or one that it overrides has, and whether it takes others."""
    specs = [inspect.getfullargspec(inspect.unwrap(each.forward)) for each in _forwards(model)]
    names: set[str] = set()
    for spec in specs:
        names.update(spec.args[1:], spec.kwonlyargs)
        if not spec.varkw:
            break
    return frozenset(names), bool(specs[0].varkw)


def _safe_layout(model: Any, hints: frozenset[str], flatten: bool) -> Layout | str:
    """Try a replica. If that cannot run, as with layers that need a GPU, try the model itself."""
    try:
        config = model.config.get_text_config()
        try:
            layout = _trial(Replica(model), config, hints, flatten)
        except Exception as error:
            if not _is_whole(model):
                raise UsageError(f"it is sharded or has no weights, and {error}") from error
            with _evaluating(model):
                layout = _trial(model, config, hints, flatten)
    except Exception as error:
        return f"a trial failed: {str(error).rstrip('.')}"
    return (
        layout
        or f"under {_attention(config)} attention, their outputs differ from those they have alone"
    )


def _is_whole(model: Any) -> bool:
    """Tell whether a model can run without other ranks."""
    return not any("fsdp" in type(each).__module__ for each in model.modules()) and not any(
        each.is_meta or hasattr(each, "device_mesh") or hasattr(each, "ds_id")
        for each in model.parameters()
    )


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        yield model.eval()
    finally:
        for module, mode in modes.items():
            module.training = mode


def _trial(model: Any, config: Any, hints: frozenset[str], flatten: bool) -> Layout | None:
    """Return a layout that changes the outputs far less than joining the documents does."""
    size, positions = config.vocab_size, torch.arange(_LENGTH).repeat(2, 2)
    ids = (size // 4 + torch.arange(4 * _LENGTH) % (size // 2)).view(2, -1)  # no special tokens

    def run(**batch: Any) -> Any:
        batch = {n: v.to(model.device) if torch.is_tensor(v) else v for n, v in batch.items()}
        return model(**batch)[0].float().flatten()

    def run_packed(layout: Layout) -> Any:
        inputs = {"input_ids": ids, "position_ids": positions}
        return run(**layout.arrange(inputs, np.ones(ids.shape, bool), positions.numpy() == 0))

    flat, rows = Layout(True, hints), Layout(False, hints)
    packed = run_packed(flat)  # first, since it fails at once where a kernel is missing
    plain = {"use_cache": False} if "use_cache" in hints else {}
    alone, joined = run(input_ids=ids.view(4, -1), **plain), run(input_ids=ids, **plain)
    if packed.shape != alone.shape:  # one output for each row
        return None
    limit = max(1e-3, 16 * torch.finfo(model.dtype).eps) * (joined - alone).abs().max()
    if not (packed - alone).abs().max() < limit:
        return None
    with contextlib.suppress(Exception):  # some layers take edges only with a single row
        if not flatten and (run_packed(rows) - alone).abs().max() < limit:
            return rows
    return flat


def _attention(config: Any) -> str:
    return str(config._attn_implementation)  # noqa: SLF001
