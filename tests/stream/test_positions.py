"""Where a loop starts, after whatever came before it, under every executor."""

import gc
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp
from tests.helpers import numbered

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")

STEPS = 4
EXECUTORS = {
    "directly": lambda stream: stream,
    "Loader": lambda stream: sp.Loader(stream, num_workers=0),
    "Loader's workers": lambda stream: sp.Loader(stream, num_workers=1),
    "DataLoader": lambda stream: DataLoader(stream, None, num_workers=2),
    "persistent": lambda stream: DataLoader(stream, None, num_workers=2, persistent_workers=True),
}
IN_PROCESS, FORKING = list(EXECUTORS)[:2], list(EXECUTORS)[2:]
every_executor = pytest.mark.parametrize(
    "executor", [*IN_PROCESS, *(pytest.param(name, marks=pytest.mark.slow) for name in FORKING)]
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("data"), STEPS)


def place(_):
    return [sp.context().epoch, round(sp.context().progress * STEPS)]


def placed(data, shuffle=True):
    """A stream whose batches are their own epoch and step."""
    return sp.Stream(data, batch_size=1, shuffle=shuffle, collate_fn=place)


def taken(batches, count=None):
    """Run a loop that breaks after `count` batches. Return their numbers, counted over all epochs."""
    return [epoch * STEPS + step for epoch, step in itertools.islice(batches, count)]


@every_executor
@pytest.mark.parametrize(
    ("shuffle", "start", "counts", "expected"),
    [
        (True, 0, [None, None], [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (True, 0, [3, 3, 4, 2], [[0, 1, 2], [3], [4, 5, 6, 7], [8, 9]]),
        (True, 0, [1, 1, 1, 1, None], [[0], [0], [1], [2], [3]]),
        (True, 6, [1, None, 1, 2], [[6], [6, 7], [8], [8, 9]]),
        (True, 3, [1, None, 2], [[3], [3], [4, 5]]),
        (False, 0, [2, 1, 1, 1, None, 2], [[0, 1], [0], [0], [0], [0, 1, 2, 3], [4, 5]]),
        (False, 5, [1, 2, 2], [[5], [5, 6], [4, 5]]),
    ],
)
def test_each_loop_starts_by_the_rules(data, executor, shuffle, start, counts, expected):
    stream = placed(data, shuffle)
    batches = EXECUTORS[executor](stream)
    stream.set_epoch(*divmod(start, STEPS))

    assert [taken(batches, count) for count in counts] == expected


@every_executor
def test_setting_an_epoch_again_restarts_it_but_keeps_a_restored_step(data, executor):
    stream = placed(data)
    batches = EXECUTORS[executor](stream)
    found = [taken(batches, 2)]
    state = stream.state_dict()
    for count in (3, None, 2):
        stream.set_epoch(0)
        found.append(taken(batches, count))
    stream.load_state_dict(state)
    for count in (1, 1, None):
        stream.set_epoch(0)
        found.append(taken(batches, count))

    assert found == [[0, 1], [0, 1, 2], [0, 1, 2, 3], [0, 1], [2], [2], [2, 3]]


@settings(max_examples=25)
@given(st.lists(st.sampled_from([2, 3, 4, None, "look", "resume"]), max_size=8), st.booleans())
def test_no_habit_loses_or_repeats_a_batch(data, habits, on_stream):
    loader, trained, looked = sp.Loader(placed(data), num_workers=0), [], False
    for habit in habits:
        if habit == "look":
            looked = looked or bool(taken(loader, 1))
        elif habit != "resume":
            trained, looked = trained + taken(loader, habit), False
        elif not looked:
            state = (loader.dataset if on_stream else loader).state_dict()
            loader = sp.Loader(placed(data), num_workers=0)
            (loader if on_stream else loader.dataset).load_state_dict(state)
        assert loader.epoch == loader.dataset.epoch == len(trained) // STEPS

    assert trained == list(range(len(trained)))


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["directly", "DataLoader", "persistent"])
def test_a_streams_epoch_changes_when_the_next_loop_begins(data, executor):
    stream, found = placed(data), []
    batches = EXECUTORS[executor](stream)
    for _ in range(2):
        found += taken(batches)
        stream.set_epoch(stream.epoch + 1)
    found += taken(batches) + taken(batches)

    assert found == list(range(4 * STEPS)) and stream.epoch == 3


def test_a_look_through_a_dataloader_that_batches_is_replayed(data):
    samples = DataLoader(sp.Stream(data, shuffle=True), batch_size=2, collate_fn=list)
    first = next(iter(samples))

    assert [len(batch) for batch in samples] == [2, 2] and len(first) == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_accelerate_runs_whole_epochs_and_refuses_to_undo_a_position(data, workers):
    from accelerate.data_loader import DataLoaderShard

    batches = DataLoaderShard(stream := placed(data), batch_size=None, num_workers=workers)
    assert taken(batches, 1) + taken(batches) + taken(batches, 2) == [0, 0, 1, 2, 3, 4, 5]
    with pytest.raises(sp.ShardpipeError, match="read ahead"):
        stream.state_dict()
    for _ in range(2):
        with pytest.raises(sp.ShardpipeError, match="start of epoch 1"):
            taken(batches)
        stream.set_epoch(5)


def test_a_new_loader_for_each_epoch_goes_on_beside_a_preview(data):
    stream = placed(data)
    taken(preview := sp.Loader(stream, num_workers=0), 1)
    found = [number for _ in range(3) for number in taken(sp.Loader(stream, num_workers=0))]

    assert found == list(range(3 * STEPS)) and preview.epoch == 0


def test_a_new_loader_for_each_epoch_goes_on(data):
    stream, found = placed(data), []
    taken(stream, 2)
    for _ in range(3):
        loader = sp.Loader(stream, num_workers=0)
        found += taken(loader)

    assert found == list(range(3 * STEPS)) and stream.state_dict() == loader.state_dict()


def test_several_loaders_keep_their_own_positions_and_the_stream_names_none(data):
    stream = placed(data)
    first, second = (sp.Loader(stream, num_workers=0) for _ in range(2))
    assert (taken(first, 3), taken(stream), taken(second, 2)) == ([0, 1, 2], [0, 1, 2, 3], [0, 1])
    calls = {"set_epoch": [0], "indices": [0], "load_state_dict": [{}], "state_dict": []}
    for method, arguments in calls.items():
        with pytest.raises(sp.ShardpipeError, match=f"2 Loaders.*stream.{method}"):
            getattr(stream, method)(*arguments)

    del second
    assert stream.state_dict()["step"] == 3


@every_executor
def test_an_epoch_that_is_set_within_a_loop_ends_it_unless_it_is_the_same(data, executor):
    stream = placed(data)
    batches = iter(executor := EXECUTORS[executor](stream))
    next(batches)
    stream.set_epoch(0)
    assert taken(batches, 1) == [1] and stream.state_dict()["step"] == 2
    stream.set_epoch(3)
    with pytest.raises(sp.ShardpipeError, match="before iter"):
        next(batches)

    assert taken(executor) == [12, 13, 14, 15]


def test_an_epoch_that_is_set_after_the_workers_have_begun_is_refused(data):
    stream = placed(data)
    batches = iter(DataLoader(stream, None, num_workers=1))
    stream.set_epoch(3)
    with pytest.raises(sp.ShardpipeError, match="had begun at epoch 0, step 0"):
        next(batches)
    batches._shutdown_workers()


class Wrapper(IterableDataset):
    def __init__(self, stream, times=1):
        self.stream, self.times = stream, times

    def __iter__(self):
        for _ in range(self.times):
            yield from self.stream


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("times", [1, 2])
def test_a_stream_within_another_dataset_never_repeats_an_epoch(data, persistent, times):
    stream = placed(data)
    batches = DataLoader(Wrapper(stream, times), None, num_workers=2, persistent_workers=persistent)
    assert taken(batches) + taken(batches) == list(range(2 * times * STEPS))
    if times == 1:
        assert [taken(batches, count) for count in (1, 2, 2)] == [[8], [8, 9], [12, 13]]
        with pytest.raises(sp.ShardpipeError, match="cannot know how many"):
            stream.state_dict()


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("count", [1, 3, STEPS, None])
def test_a_stateful_dataloader_restores_the_epoch_too(data, workers, count):
    first, second = (StatefulDataLoader(placed(data), None, num_workers=workers) for _ in range(2))
    first.dataset.set_epoch(5)
    found = taken(first, count)
    second.load_state_dict(first.state_dict())
    if count == 1:
        taken(second, 1)
    while len(found) <= STEPS:
        found += taken(second)

    assert found == list(range(5 * STEPS, 7 * STEPS)) and second.dataset.epoch == 6


def test_a_dataloaders_workers_end_with_its_iterator(data):
    gc.disable()
    try:
        batches = iter(DataLoader(placed(data), None, num_workers=1))
        (worker,) = batches._workers
        next(batches)
        del batches
        assert not worker.is_alive()
    finally:
        gc.enable()
