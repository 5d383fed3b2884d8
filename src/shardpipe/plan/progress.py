"""Track how far a mixture has read each source, so that a changed mixture can continue there."""

import itertools
from collections import defaultdict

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

    def __init__(self, blend: Blend | None, buckets: Buckets | None) -> None:
        self._blend = blend
        ids = [name[:_ID_DIGITS] for name in blend.ids] if blend else []
        patterns = blend.patterns(buckets) if blend else []
        self._unchanged = tuple(SourceProgress(ids[n], n, 0, own) for n, own in enumerate(patterns))

    def saved(self, sources: Sources, epoch: int) -> Sources:
        """Return a position's sources as a state saves them, with their total draws before `epoch`."""
        if not self._blend:
            return sources
        counts = itertools.chain(self._blend.drawn_before(epoch), itertools.repeat(0))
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
        before, changes = (self._blend.drawn_before(each) for each in (epoch, epoch + begun))
        sources, sizes = [], self._blend.sizes
        for n, own in enumerate(self._unchanged):
            each = known[own.id].pop() if known[own.id] else replace(own, number=next(unused))
            sources.append(replace(own, number=each.number, drawn=each.drawn - before[n]))
            if each.pattern != own.pattern and (sources[n].drawn + changes[n]) % sizes[n]:
                raise StateError(
                    f"The state is in the middle of a pass over source {n}, whose order depends on "
                    "the mixture's length buckets and groups. Those have changed with the sources, "
                    "the batch limits or group_by, so samples would be lost and repeated. Keep them "
                    "as they were, or start the sources afresh with set_epoch() and no state."
                )
        sources += (each for left in known.values() for each in reversed(left))
        return () if tuple(sources) == self._unchanged else tuple(sources)
