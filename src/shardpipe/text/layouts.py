"""The ways in which a batch tells a model where the documents of its rows begin."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

EDGES = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"})
HINTS = EDGES | {"use_cache", "seq_idx"}


class Layout(NamedTuple):
    """Rows as they are, or joined into one without padding."""

    flat: bool
    hints: frozenset[str]  # those of `HINTS` that the model takes

    def arrange(
        self, inputs: dict[str, Any], real: NDArray[np.bool_], starts: NDArray[np.bool_]
    ) -> dict[str, Any]:
        """Return the batch, given which tokens are not padding and which begin a document."""
        hints: dict[str, Any] = {"use_cache": False}  # with a cache, masks ignore `position_ids`
        if self.flat or self.hints >= EDGES:
            starts = starts[real] if self.flat else starts.copy()
            if not self.flat:
                starts[:, 0] = True  # also where a row begins with padding
            edges = np.append(np.flatnonzero(starts), starts.size).astype(np.int32)
            lengths = edges[1:] - edges[:-1]
            hints["cu_seq_lens_q"] = hints["cu_seq_lens_k"] = torch.from_numpy(edges)
            hints["max_length_q"] = hints["max_length_k"] = int(lengths.max(initial=0))
        if self.flat:
            kept = torch.from_numpy(real)
            inputs = {
                name: value[kept][None] if _is_per_token(name, value, real) else value
                for name, value in inputs.items()
            }
            positions = np.arange(starts.size) - edges[:-1].repeat(lengths)
            numbers = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
            inputs["position_ids"] = torch.from_numpy(positions)[None]
            hints["seq_idx"] = torch.from_numpy(numbers)[None]
        return inputs | {name: value for name, value in hints.items() if name in self.hints}


def _is_per_token(name: str, value: Any, real: NDArray[np.bool_]) -> bool:
    return getattr(value, "shape", ())[:2] == real.shape and not name.startswith("pixel_")
