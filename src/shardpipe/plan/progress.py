"""Track how far a mixture has read each source, so that a changed mixture can continue there."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from shardpipe.errors import StateError
from shardpipe.plan.buckets import Buckets
from shardpipe.plan.mixing import Blend
from shardpipe.plan.state import SourceProgress, Sources

_ID_DIGITS = 10


class Progress:
    """Translates between the `Sources` of a saved state and those of a `Position`.

    A stream that does not mix sources passes them on unchanged, in case a later stream does.
    """

    def __init__(self, blend: Blend | None, ids: Sequence[str], buckets: Buckets | None) -> None:
        self._blend = blend
        self._unchanged: Sources = ()
        if blend:
            patterns = blend.patterns(buckets)
            self._unchanged = tuple(
                SourceProgress(each[:_ID_DIGITS], n, 0, patterns[n]) for n, each in enumerate(ids)
            )

    def saved(self, sources: Sources, epoch: int) -> Sources:
        """Return a position's sources as a state saves them, with their total draws before `epoch`."""
        counts = itertools.chain(self._drawn_before(epoch), itertools.repeat(0))
        pairs = zip(sources or self._unchanged, counts, strict=False)
        return tuple(replace(each, drawn=each.drawn + drawn) for each, drawn in pairs)

    def restored(self, saved: Sources, epoch: int, begun: bool) -> Sources:
        """Return sources for a `Position`, such that each saved source continues where it was.

        An epoch that has `begun` keeps its order, so new buckets apply from the next one on.
        """
        if not saved or not self._blend:
            return saved
        known = defaultdict(list)  # a dataset may be in a mixture twice
        for each in reversed(saved):
            known[each.id].append(each)
        unused = itertools.count(max(each.number for each in saved) + 1)
        sources, changes = [], self._drawn_before(epoch + begun)
        sizes = [stop - start for start, stop in itertools.pairwise(self._blend.edges)]
        for n, (own, drawn) in enumerate(
            zip(self._unchanged, self._drawn_before(epoch), strict=True)
        ):
            each = known[own.id].pop() if known[own.id] else replace(own, number=next(unused))
            sources.append(replace(own, number=each.number, drawn=each.drawn - drawn))
            if each.pattern != own.pattern and (sources[n].drawn + changes[n]) % sizes[n]:
                raise StateError(
                    f"The state is in the middle of a pass over source {n}, whose order depends on "
                    "the mixture's length buckets and groups. Those have changed with the sources, "
                    "the batch limits or group_by, so samples would be lost and repeated. Keep them "
                    "as they were, or start the sources afresh with set_epoch() and no state."
                )
        sources += (each for left in known.values() for each in reversed(left))
        return () if tuple(sources) == self._unchanged else tuple(sources)

    def _drawn_before(self, epoch: int) -> list[int]:
        return self._blend.drawn_before(epoch) if self._blend else []
