"""Parameters that vary: `v`, `v~r`, `a:b` or `a:b~r`."""

import math
import numbers
from typing import NamedTuple, Self

import numpy as np

from shardpipe.errors import UsageError

#: A number, or a range as text.
Ranged = float | str


class Range(NamedTuple):
    """From `start` to `end` over the training, give or take `radius`."""

    start: float
    end: float
    radius: float

    @classmethod
    def of(cls, name: str, given: Ranged, least: float, most: float) -> Self:
        """Read a parameter, all of whose values must lie within limits."""
        texts = [given, given, "0"]
        if isinstance(given, str):
            ends, tilde, radius_text = given.partition("~")
            first, colon, last = ends.partition(":")
            texts = [first, last if colon else first, radius_text if tilde else "0"]
        start, end, radius = map(_number, texts)
        if not (math.isfinite(start) and math.isfinite(end) and 0 <= radius < math.inf):
            raise UsageError(
                f"{name} is {shown(given)}. Give a number, or a range: v~r (v, give or take r), "
                "a:b (from a to b over the training) or a:b~r."
            )
        for reached in (min(start, end) - radius, max(start, end) + radius):
            if not least <= round(reached, 9) <= most:
                raise UsageError(
                    f"{name} reaches {reached:g}. Keep it from {least:,.15g} to {most:,.15g}."
                )
        return cls(start, end, radius)

    def draw(self, rng: np.random.Generator, clock: float) -> float:
        """Return a value for this point of the training, from 0 to 1."""
        centre = self.start + clock * (self.end - self.start)
        return centre + rng.uniform(-self.radius, self.radius) if self.radius else centre


def plain_number(name: str, given: object, least: float, most: float) -> float:
    """Read a parameter that cannot be a range."""
    number = _number(given)
    if not least <= number <= most:
        raise UsageError(
            f"{name} is {shown(given)}. Give one number from {least:,.15g} to {most:,.15g}."
        )
    return number


def shown(given: object) -> str:
    """Quote a user's value briefly, and without the rest of a URL, which may hold credentials."""
    text = repr(given)
    kept = text.partition("://")[0][:40]
    return text if kept == text else f"{kept}..."


def _number(given: object) -> float:
    if isinstance(given, bool) or not isinstance(given, str | numbers.Real):
        return math.nan
    try:
        return float(given)
    except (ValueError, OverflowError):
        return math.nan
