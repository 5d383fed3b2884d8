"""Decode and transform samples one at a time, and find fillers for skipped or damaged ones.

Fillers come from the rank's nearby steps, so they are usually cached. They fit `max_batch_length`,
and are the same on every run. After 64 unusable candidates in a row, a batch repeats its own
samples. If it has none, and 10,000 candidates from the whole epoch are unusable, that is an error.
Under `group_by`, a batch whose group has no usable sample is filled from one other group.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardpipe.errors import DamagedSampleError, DataError, Skip, UndecodableError
from shardpipe.plan.draws import derive
from shardpipe.plan.planner import Step
from shardpipe.reading import calls
from shardpipe.reading.codecs import finish_decoding
from shardpipe.reading.fetching import Fetched
from shardpipe.reading.sample import Batching, Context
from shardpipe.stream.meter import Meter
from shardpipe.stream.schedule import Lane, Schedule
from shardpipe.stream.stages import FILLER_KEY, SAMPLE_KEY, STAND_IN_KEY, Stages

_MOST_MISSES = 64  # unusable candidates for a filler, in a row


class BatchSamples(NamedTuple):
    """The samples of one batch, and what it lost."""

    samples: list[Any]
    keys: list[str]
    fillers: list[bool]
    lost: list[int]  # where in the planned batch the skipped and damaged real samples were
    damage: list[DamagedSampleError]
    intact: bool  # nothing was lost, so the samples are exactly the planned ones


class _Occurrence(NamedTuple):
    """A sample, and what is needed to make it again."""

    sample: Any
    key: str
    position: int
    seed: int
    is_filler: bool = True


@dataclass
class SampleMaker:
    """Decodes and transforms the samples of one step."""

    schedule: Schedule
    stages: Stages
    lane: Lane
    step: int
    batching: dict[str, Batching]
    meter: Meter

    def make(self, planned: Step, fetched: Fetched, run: slice, max_errors: int) -> BatchSamples:
        """Return the samples. A damaged or skipped one leaves a gap, which a filler may take."""
        positions, seeds = planned.positions.tolist(), self._seeds(planned)
        samples, lost, damage = [], [], list[DamagedSampleError]()
        for number, place in enumerate(range(run.start, run.stop)):
            real = number < planned.real
            sample = self._one(fetched, place, positions[number], seeds[number], filler=not real)
            samples.append(sample)
            if sample is None and real:  # a filler's failure is not counted
                lost.append(number)
                if place not in fetched.damage:
                    continue
                damage.append(fetched.damage[place])
                if len(damage) > max_errors:
                    raise too_damaged(damage[0], max_errors)
        marks = [number >= planned.real for number in range(len(samples))]
        if all(sample is not None for sample in samples):
            return BatchSamples(samples, fetched.keys[run], marks, [], [], intact=True)

        occurrences = map(_Occurrence, samples, fetched.keys[run], positions, seeds, marks)
        members = [None if each.sample is None else each for each in occurrences]
        fillers = iter(self._fillers([each for each in members if each], len(members), damage))
        batch = [each for member in members if (each := member or next(fillers, None))]
        for each in batch if self.stages.keeps_columns else ():
            finish_decoding(each.sample)  # an intact batch would copy their stored bytes
        samples, keys, _, _, marks = map(list, zip(*batch, strict=True))
        return BatchSamples(samples, keys, marks, lost, damage, intact=False)

    def _seeds(self, planned: Step) -> list[int]:
        if not self.stages.sample_context:
            return [0] * len(planned.slots)
        key = derive(self.schedule.identity.seed, SAMPLE_KEY, self.lane.epoch)
        seeds = [derive(key, slot) for slot in planned.slots[: planned.real].tolist()]
        fillers = range(planned.real, len(planned.slots))
        return seeds + [self.schedule.key(FILLER_KEY, self.lane, self.step, n) for n in fillers]

    def _one(self, fetched: Fetched, place: int, position: int, seed: int, *, filler: bool) -> Any:
        """Return a finished sample, or None if it is lost. Damage is recorded in `fetched.damage`."""
        if place in fetched.damage:
            return None
        stages, meter = self.stages, self.meter
        meter.work_on(position)

        def decode_and_transform(_: None = None) -> Any:
            sample = fetched.sample(place, stages.lazy)
            sample["__filler__"] = filler
            if not stages.transforms:
                return sample
            meter.lap("decode")
            try:
                return stages.transform(sample)
            finally:
                meter.lap("transform")

        try:
            if not stages.sample_context:
                return decode_and_transform()
            work = "The transform" if stages.transforms else "Decoding"
            return calls.call(
                decode_and_transform,
                None,
                Context(seed, self.lane.epoch, self.lane.progress(self.step), self.batching),
                seed=stages.seed_samples,
                describe=lambda: f"{work} failed on sample {fetched.keys[place]!r}",
                on_sample=True,
            )
        except UndecodableError as error:
            fetched.damage[place] = fetched.undecodable(place, error)
        except Skip:
            pass
        return None

    def _filler(self, position: int, seed: int) -> list[_Occurrence]:
        """Make a filler, if the sample is usable. Read it again, as transforms may work in place."""
        fetched = Fetched(self.schedule.view, np.array([position]))
        self.meter.lap("read")
        sample = self._one(fetched, 0, position, seed, filler=True)
        return [] if sample is None else [_Occurrence(sample, fetched.keys[0], position, seed)]

    def _fillers(
        self, members: list[_Occurrence], size: int, damage: list[DamagedSampleError]
    ) -> list[_Occurrence]:
        """Return the fillers that make a batch full under `drop_last`, and otherwise not empty."""
        lane, batch = self.lane, list(members)
        wanted = size if lane.sizing.drop_last else 1
        if len(batch) >= wanted:
            return []
        plan, taken, misses = self.schedule.plan(lane), {each.position for each in batch}, 0
        key = self.schedule.key(STAND_IN_KEY, lane, self.step)
        groups = plan.stand_ins(*lane.virtual(self.step), size, key)
        candidates = itertools.chain.from_iterable(itertools.takewhile(lambda _: not batch, groups))
        if batch:
            candidates = itertools.chain(next(groups))
        for number, (position, capacity) in enumerate(candidates):
            misses += 1
            # An empty batch that finds no short enough samples takes fewer, longer ones.
            fits = capacity >= wanted or (not batch and misses > _MOST_MISSES)
            if position not in taken and fits:
                batch += (found := self._filler(position, derive(key, number)))
                if found:
                    taken.add(position)
                    wanted, misses = min(wanted, capacity), 0
            if len(batch) >= wanted or (batch and misses >= _MOST_MISSES):
                break
        # Repeat the batch's own samples. With the same seed, the transform will not skip them.
        for each in itertools.islice(itertools.cycle(batch.copy()), wanted - len(batch)):
            batch += self._filler(each.position, each.seed)
        if len(batch) >= wanted:
            return batch[len(members) :]
        if damage:
            raise DamagedSampleError(f"{damage[0]} No sound sample was found to stand in.")
        raise DataError(
            f"Step {self.step} of epoch {lane.epoch} has skipped samples, and every sample that was "
            "tried in their place was skipped or damaged too. Check when the transform or decoder "
            "raises Skip, or filter the data with where() or require()."
        )


def too_damaged(error: DamagedSampleError, max_errors: int) -> DamagedSampleError:
    """Return the error for a damaged sample that exceeds `max_errors`."""
    if not max_errors:
        return error
    more = type(error)(f"{error} This epoch has more damaged samples than max_errors={max_errors}.")
    more.__cause__ = error.__cause__
    return more
