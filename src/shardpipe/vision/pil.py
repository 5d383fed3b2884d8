"""Let a transform that wants a PIL image have one."""

import random
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from shardpipe.errors import ShardpipeError, Skip, TransformError, UsageError
from shardpipe.reading.sample import context

_TOO_MANY_ARGUMENTS = re.compile(r"takes [12] positional arguments? but [23] were given")


def call_with_either(run: Callable[[Any], Any], image: Any, targets: list[str]) -> Any:
    """Call `run` on the image. If it fails on a tensor, repeat the same draws on a PIL image.

    Nothing is remembered for the next sample, whose result would then depend on its worker.
    `targets` names the fields that `run` passes to the transform beside the image.
    """
    from torchvision.transforms.v2.functional import to_pil_image

    # A PIL image could not hold other values exactly.
    can_retry = isinstance(image, torch.Tensor) and image.dtype == torch.uint8 and len(image) <= 4
    # The first call may work in place before it fails.
    backup, rewind = image.clone() if can_retry else None, _mark_generators()
    try:
        return run(image)
    except (ShardpipeError, Skip):
        raise
    except Exception as error:  # PIL's functions raise many types on a tensor, even OSError
        if targets and isinstance(error, TypeError) and _TOO_MANY_ARGUMENTS.search(str(error)):
            raise UsageError(
                f"This transform takes only an image, so it cannot move {targets}. Leave them out "
                "with select_fields(), or use torchvision.transforms.v2."
            ) from error
        if backup is None:
            raise
        on_tensor = f"{type(error).__name__}: {error}"
        rewind()
        try:
            return run(to_pil_image(backup))
        except Skip:
            raise
        except Exception as second:
            raise TransformError(
                f"On a tensor, it raised {on_tensor}\n"
                f"On a PIL image, it raised {type(second).__name__}: {second}"
            ) from second


def as_tensor(image: Any) -> torch.Tensor:
    """Return the image that a transform gave as a plain tensor."""
    from torchvision.transforms.v2.functional import pil_to_tensor

    if isinstance(image, Image.Image):
        if mode := {"1": "L", "P": "RGB"}.get(image.mode):
            image = image.convert(mode)
        image = pil_to_tensor(image)
    if not isinstance(image, torch.Tensor):
        raise UsageError(f"The transform gave a {type(image).__name__}. End it with v2.ToImage().")
    return image.as_subclass(torch.Tensor)


def _mark_generators() -> Callable[[], None]:
    """Return a function that puts the generators that a transform may use back as they are now."""
    python, numpy, pytorch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    own = context().rng.bit_generator
    own_state = own.state
    random.setstate(python)  # outside a Stream, context() has drawn from it

    def rewind() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)
        own.state = own_state

    return rewind
