"""`group_by`, `weighted`, mixing by length, and mixtures that change between epochs."""

import itertools
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp
from tests.helpers import length_of, loaders, numbered, real_keys


def lang_of(number):
    return None if number % 10 == 0 else "xx" if number == 7 else ["de", "en", "en"][number % 3]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    table = pa.table(
        {"key": [f"s{n}" for n in range(150)], "lang": [lang_of(n) for n in range(150)]}
    )
    return (
        numbered(tmp_path_factory.mktemp("data"), 150)
        .join(table)
        .select_fields(["input_ids", "number"])
    )


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {
        name: numbered(tmp_path_factory.mktemp(name), 20 + n, prefix=name)
        for n, name in enumerate("abc")
    }


def skip_some(sample):
    if sample["number"] % 4 == 1:
        raise sp.Skip
    return sample


@pytest.mark.slow
@settings(max_examples=15)
@given(
    limits=st.sampled_from(
        [{"batch_size": 8}, {"max_batch_length": 70}, {"batch_size": 4, "max_batch_length": 70}]
    ),
    shuffle=st.booleans(),
    sizes=st.tuples(st.sampled_from([1, 3, 16]), st.sampled_from([1, 2, 40])),
    taken=st.integers(0, 4),
)
def test_each_batch_has_one_group_and_every_sample_comes_once(data, limits, shuffle, sizes, taken):
    before, after = (
        loaders(data, size, shuffle=shuffle, group_by="lang", **limits) for size in sizes
    )
    taken = min(taken, len(before[0]) - 1)
    batches = [batch for loader in before for batch in itertools.islice(loader, taken)]
    for loader in after:
        loader.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
    rests = [list(loader) for loader in after]
    batches += itertools.chain(*rests)

    assert (
        sorted(real_keys(batches)) == sorted(f"s{n}" for n in range(150))
        and len(set(map(len, rests))) == 1
    )
    for batch in batches:
        assert len(set(map(lang_of, batch["number"].tolist()))) == 1
        assert len(batch["number"]) <= limits.get("batch_size", 99)
        assert batch["input_ids"].numel() <= limits.get("max_batch_length", 999)


def test_fillers_are_of_their_batchs_group_and_drop_last_needs_full_groups(data):
    options = {
        "batch_size": 6,
        "group_by": "lang",
        "shuffle": True,
        "drop_last": True,
        "transform": skip_some,
    }
    with pytest.raises(
        sp.ShardpipeError,
        match="lang='xx' has 1 samples in an epoch, and a full batch of them has 6",
    ):
        sp.Stream(data, **options)

    batches = list(sp.Stream(data.where(np.arange(150) != 7), **options))
    assert any(batch["__filler__"].any() for batch in batches)
    assert all(
        len(b["number"]) == 6 and len(set(map(lang_of, b["number"].tolist()))) == 1 for b in batches
    )


def test_a_mixture_is_grouped_by_source_or_by_a_column(data, sources):
    by_source = sp.mix([(each, 1) for each in sources.values()], epoch_size=100)
    (loader,) = loaders(by_source, 1, batch_size=8, shuffle=True, group_by="__source__")
    for _ in range(3):
        batches = list(loader)
        assert len(real_keys(batches)) == 100 and all(
            len(b["__source__"].unique()) == 1 for b in batches
        )

    for mixture in (sp.mix([(data, 1), (data.take(range(9)), 1)]), sp.weighted(data, "length")):
        batches = list(sp.Stream(mixture, batch_size=8, group_by="lang"))
        assert len(real_keys(batches)) == len(mixture)
        assert all(len(set(map(lang_of, batch["number"].tolist()))) == 1 for batch in batches)


def test_a_state_is_refused_if_its_groups_have_changed(data):
    (loader,) = loaders(data, 1, batch_size=8, group_by="lang")
    next(iter(loader))
    other = data.join(pa.table({"key": [f"s{n}" for n in range(150)], "lang": ["en"] * 150}))

    with pytest.raises(sp.ShardpipeError, match="other values in 'lang'"):
        sp.Stream(other, batch_size=8, group_by="lang").load_state_dict(loader.state_dict())
    with pytest.raises(sp.ShardpipeError, match="no column 'tongue' to group by"):
        sp.Stream(data, batch_size=8, group_by="tongue")


@pytest.mark.parametrize("limits", [{"batch_size": 7}, {"max_batch_length": 80}])
@pytest.mark.parametrize("shuffle", [False, True])
def test_weights_follow_their_samples_through_a_view_and_all_ranks(data, limits, shuffle):
    order = list(range(149, -1, -3))
    mixture = sp.weighted(
        data.take(order),
        torch.tensor([n % 4 for n in order]),
        epoch_size=2 * sum(n % 4 for n in order),
    )
    ranks = loaders(mixture, 3, shuffle=shuffle, **limits)

    for _ in range(2):
        assert Counter(real_keys(itertools.chain(*ranks))) == {
            f"s{n}": 2 * (n % 4) for n in order if n % 4
        }


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1] * 149 + [-2], "'s149' has the weight -2.0"),
        ([float("nan")] * 150, r"'s0' has the weight nan \(150 such"),
        ([0] * 150, "All 150 weights are 0"),
        ([1] * 3, r"shape \(3,\), and there are 150 samples"),
        ("lang", "not numbers"),
        ("score", "no column 'score'"),
    ],
)
def test_bad_weights_are_refused(data, weights, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        sp.weighted(data, weights)


def test_weights_by_length_are_shares_of_tokens(data, tmp_path):
    long = numbered(tmp_path / "long", 10, lengths=[200] * 10, prefix="long")
    tokens = Counter()
    for sample in sp.Stream(sp.mix([(data, 3), (long, 1)], by="length", epoch_size=3000)):
        tokens[sample["__source__"]] += len(sample["input_ids"])

    assert tokens[0] / tokens.total() == pytest.approx(0.75, abs=0.005)


def test_other_units_mix_unless_something_counts_them(data, tmp_path):
    frames = sp.write(
        [{"features": np.ones((length_of(n), 2))} for n in range(9)], tmp_path / "frames"
    )
    pairs = [(data, 1), (frames, 1)]

    assert len(list(sp.Stream(sp.mix(pairs)))) == 159
    for misuse in (
        lambda: sp.mix(pairs, by="length"),
        lambda: sp.Stream(sp.mix(pairs), max_batch_length=99),
    ):
        with pytest.raises(
            sp.ShardpipeError, match=r"different length units \('tokens' and 'frames'\)"
        ):
            misuse()


STAGES = [
    ({"a": 1, "b": 1}, 15),
    ({"c": 1, "b": 5, "a": 1}, 31),
    ({"c": 1}, 9),
    ({"a": 3, "b": 1, "c": 1}, 70),
]


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_source_goes_on_where_it_was_when_the_mixture_changes(sources, shuffle):
    state, seen = None, []
    for weights, size in STAGES:
        mixture = sp.mix(
            [(sources[name], weight) for name, weight in weights.items()], epoch_size=size
        )
        first, second = (loaders(mixture, 1, batch_size=4, shuffle=shuffle)[0] for _ in range(2))
        if state:
            first.load_state_dict(state, strict=False)
        seen += real_keys([*first, *itertools.islice(first, 1)])
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        seen += real_keys(second)
        state = json.loads(json.dumps(second.state_dict()))

    assert state["epoch"] == 8 and len(json.dumps(state["sources"])) < 3 * 30
    for name, source in sources.items():
        own = [key for key in seen if key[0] == name]
        passes = [own[at : at + len(source)] for at in range(0, len(own), len(source))]
        assert len(passes) > 2 and all(len(set(each)) == len(each) for each in passes)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_group_whose_samples_are_all_skipped_is_filled_from_one_other(tmp_path, drop_last):
    def without_welsh(sample):
        if sample["lang"] == "cy":
            raise sp.Skip
        return sample

    langs = ["en"] * 8 + ["de"] * 8 + ["cy"] * (4 if drop_last else 1)
    data = sp.write([{"lang": lang} for lang in langs], tmp_path, columns=["lang"])
    options = {"group_by": "lang", "transform": without_welsh, "drop_last": drop_last}
    batches = list(sp.Stream(data, batch_size=4, shuffle=True, **options))

    assert sorted(map(int, real_keys(batches))) == list(range(16))
    assert [len(set(batch["lang"])) for batch in batches] == [1] * 5
    assert sum(int(batch["__filler__"].sum()) for batch in batches) == (4 if drop_last else 1)


def test_new_weights_are_exact_under_a_budget_and_new_buckets_are_refused(sources):
    def loader(*weights):
        mixture = sp.mix(zip(sources.values(), weights, strict=False), epoch_size=12)
        return loaders(mixture, 1, max_batch_length=60, shuffle=True)[0]

    first, second = loader(1, 1), loader(1, 2)
    seen = real_keys(first)
    second.load_state_dict(first.state_dict(), strict=False)
    seen += real_keys(second)

    assert len(set(seen)) == 24
    plain = loaders(sp.mix([(sources["a"], 1)]), 1, batch_size=4, shuffle=True)[0]
    for other in (loader(1), loader(1, 1, 1), plain):
        with pytest.raises(sp.ShardpipeError, match="middle of a pass over source 0"):
            other.load_state_dict(second.state_dict(), strict=False)


@pytest.mark.parametrize("steps", [0, 2])
def test_a_mixture_takes_another_budget_only_where_its_passes_end(sources, steps):
    def resized(epoch_size):
        mixture = sp.mix([(sources["a"], 1)], epoch_size=epoch_size)
        first, second = (loaders(mixture, 1, max_batch_length=n, shuffle=True)[0] for n in (30, 90))
        seen = real_keys(first) + real_keys(itertools.islice(first, steps))
        second.load_state_dict(first.state_dict())
        return seen + real_keys(second) + real_keys(second)

    size = len(sources["a"])
    assert set(Counter(resized(size)).values()) == {3}
    with pytest.raises(sp.ShardpipeError, match="lost and repeated"):
        resized(size - 1)


def test_progress_outlasts_a_stage_that_is_no_mixture_and_cannot_be_rewound(sources):
    state, seen = None, []
    for data in (
        sp.mix([(sources["a"], 1)], epoch_size=5),
        sources["b"],
        sp.mix([(sources["a"], 1)], epoch_size=15),
    ):
        (loader,) = loaders(data, 1, batch_size=4, shuffle=True)
        if state:
            loader.load_state_dict(state, strict=False)
        seen += real_keys(loader)
        state = loader.state_dict()

    assert len(set(seen)) == len(seen) == 41
    with pytest.raises(sp.ShardpipeError, match="before the mixture was changed"):
        loader.set_epoch(0)


@pytest.mark.slow
def test_a_changed_mixture_resumes_under_a_stateful_dataloader(sources):
    old, new = (
        sp.mix([(sources["a"], 1), (sources["b"], weight)], epoch_size=14) for weight in (1, 6)
    )
    (earlier,) = loaders(old, 1, batch_size=2, shuffle=True)
    list(earlier)
    stream, fresh = (sp.Stream(new, batch_size=2, shuffle=True) for _ in range(2))
    stream.load_state_dict(earlier.state_dict(), strict=False)
    expected = real_keys(itertools.islice(sp.Loader(stream, num_workers=0).forever(), 14))
    stream.load_state_dict(earlier.state_dict(), strict=False)

    first, second = (
        StatefulDataLoader(each, batch_size=None, num_workers=2) for each in (stream, fresh)
    )
    seen = real_keys(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    seen += real_keys(second)
    assert fresh.epoch == 1
    assert seen + real_keys(second) == expected
