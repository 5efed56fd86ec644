"""Rates mean what they say: their units, stages by step, caps, and edits in mid-run."""

import collections
import functools

import pytest

import textmix
from tests.helpers import firsts, range_task, read, token_task
from tests.loader.numbered import (
    SPAN,
    document_of,
    global_rows,
    hosts,
    make,
    numbered_task,
    rows,
    saved,
    shares,
    stored_task,
    task_of,
    tokens,
)
from textmix import Mixture, TextmixError, mixing_rate_num_examples, mixing_rate_num_tokens
from textmix.inspection.report import inspect
from textmix.loader.log import digest_of

VARIED = [3 + 7 * index % 11 for index in range(300)]


@pytest.fixture
def abc():
    for name in "abc":
        numbered_task(name, VARIED)


def tasks_in(batch):
    return "".join(sorted(shares([batch])))


def passes(batches):
    """Counts how often each document began."""
    return collections.Counter(document_of(t) for t in tokens(batches) if t % SPAN == 0)


def restored(state, mixture, **options):
    loader = make(mixture, **options)
    loader.set_state(state, allow_changes=True)
    return loader


def long_and_short():
    numbered_task("a", [20] * 50)
    numbered_task("b", [1] * 50)
    numbered_task("c", [4] * 50)


def test_a_sub_mixture_has_its_parents_unit():
    long_and_short()
    mixture = Mixture("m", {Mixture("inner", {"a": 1, "b": 3}): 1, "c": 1}, rate_unit="tokens")
    given = shares(rows(make(mixture), 100))
    assert given == pytest.approx({"a": 0.125, "b": 0.375, "c": 0.5}, abs=0.002)


@pytest.mark.parametrize(
    "options",
    [
        {"default_rate": 1, "rate_unit": "examples"},
        {"default_rate": 1, "stages": {10**6: {"a": 1}}},
        {"default_rate": 1, "stop_on_empty_dataset": True},
        {"default_rate": mixing_rate_num_examples},
    ],
)
def test_a_sub_mixture_that_counts_examples_goes_on_sharing_them_out(options):
    long_and_short()
    mixture = Mixture("m", {Mixture("inner", ["a", "b"], **options): 1, "c": 1}, rate_unit="tokens")
    given = shares(rows(make(mixture), 100))
    assert given["a"] / given["b"] == pytest.approx(20, rel=0.02)


@pytest.mark.parametrize(
    "rate", [mixing_rate_num_tokens, functools.partial(mixing_rate_num_tokens, scale=2)]
)
def test_rates_from_tokens_are_shares_of_tokens(rate):
    numbered_task("a", [1] * 200)
    numbered_task("b", [40] * 20)
    assert shares(rows(make(Mixture("m", ["a", "b"], rate)), 50))["a"] == pytest.approx(0.2, 0.01)


def test_a_run_that_began_before_units_were_implied_keeps_sharing_out_examples():
    numbered_task("a", [1] * 200)
    numbered_task("b", [40] * 20)
    released = make(Mixture("m", ["a", "b"], mixing_rate_num_tokens, rate_unit="examples"))
    rows(released, 3)
    state = saved(released)
    state["settings"]["since_format"] = 3
    del state["checksum"]
    state["checksum"] = digest_of(state)

    loader = make(Mixture("m", ["a", "b"], mixing_rate_num_tokens))
    loader.set_state(state)
    assert rows(loader, 20) == rows(released, 20)


@pytest.mark.parametrize("packing", ["best_fit", "in_order", "concat"])
def test_every_lane_begins_a_stage_with_exactly_its_step(abc, packing):
    mixture = Mixture("m", {"a": 1}, stages={1000: {"b": 1}, 1003: {"c": 1}}, stage_unit="steps")
    loaders = hosts(mixture, 2, lanes=4, packing=packing)
    batches = global_rows(loaders, 1005)
    assert "".join(map(tasks_in, batches)) == "a" * 1000 + "bbb" + "cc"

    loaders[0].seek(999)
    assert rows(loaders[0], 6) == [batch[:4] for batch in batches[999:]]


def test_a_stage_keeps_its_step_through_new_shapes_skips_rates_and_restores(abc):
    inner = Mixture("inner", {"a": 1}, stages={9: {"b": 1}}, stage_unit="steps")
    mixture = Mixture("m", {inner: 1, "c": 1e-9})
    loader = make(mixture, "best_fit", lanes=2)
    batches = rows(loader, 2)
    loader.set_shape(batch_size=20)
    batches += rows(loader, 2)
    loader.skip(30)
    batches += rows(loader, 2)
    loader.set_rates({"c": 1})
    loader = restored(saved(loader), mixture, packing="best_fit")
    batches += rows(loader, 5)
    assert "".join(map(tasks_in, batches)) == "aaaaaacccbb"


def test_rates_that_are_set_at_a_stages_step_replace_that_stages(abc):
    mixture = Mixture("m", {"a": 1, "c": 1e-9}, stages={2: {"b": 1}}, stage_unit="steps")
    loader = make(mixture, lanes=4)
    batches = rows(loader, 2)
    loader.set_rates({"c": 1})
    assert "".join(map(tasks_in, batches + rows(loader, 3))) == "aaccc"


@pytest.mark.parametrize(("step", "expected"), [(7, "aabb"), (5, "bbbb"), (2, "bbbb")])
def test_a_restore_may_add_a_stage_at_any_step(abc, step, expected):
    loader = make(Mixture("m", {"a": 1}))
    rows(loader, 5)
    staged = Mixture("m", {"a": 1}, stages={step: {"b": 1}}, stage_unit="steps")
    assert "".join(map(tasks_in, rows(restored(saved(loader), staged), 4))) == expected


def test_a_stage_whose_tasks_run_out_ends_early_and_later_ones_keep_their_steps():
    for name in "abc":
        numbered_task(name, [16] * 16)
    stages = {5: {"b": 1}, 7: {"c": 1}}
    mixture = Mixture("m", {"a": 1}, stages=stages, stage_unit="steps", max_epochs={"a": 1})
    assert "".join(map(tasks_in, rows(make(mixture), 9))) == "aabbbbbcc"


def test_get_dataset_counts_steps_in_batches():
    range_task("a", 10, 50)
    range_task("b", 100, 50)
    mixture = Mixture("m", {"a": 1}, stages={3: {"b": 1}}, stage_unit="steps")
    options = {"sequence_length": {"targets": 2}, "num_epochs": None}
    batches = read(textmix.get_dataset(mixture, batch_size=5, **options), 5)
    is_late = [{token >= 100 for row in batch["targets"] for token in row} for batch in batches]
    assert is_late == [{False}] * 3 + [{True}] * 2

    with pytest.raises(TextmixError, match=r"stage_unit='steps' needs .* batch_size"):
        textmix.get_dataset(mixture, **options)


@pytest.mark.parametrize("count", [1, 4])
def test_rates_that_are_set_while_lanes_cross_a_stages_start_hold_in_all_or_are_refused(abc, count):
    mixture = Mixture("m", {"a": 1, "c": 1e-9}, stages={1000: {"b": 1}})
    loaders = hosts(mixture, count, lanes=4, batch_size=4, packing="in_order")
    outcomes = set()
    for step in [20, *range(150, 175), 300]:
        for loader in loaders:
            loader.seek(step)
        try:
            for loader in loaders:
                loader.set_rates({"c": 1})
        except TextmixError as error:
            assert "stage_unit" in str(error)
            outcomes.add("refused")
            continue
        # Before the stage they end at its start. After it they last.
        last = global_rows(loaders, 200)[-1]
        outcomes.add(tasks_in(last))
    assert outcomes == {"b", "refused", "c"}


def test_rates_that_would_keep_a_sub_mixtures_stage_from_beginning_are_refused(abc):
    inner = Mixture("inner", {"a": 1}, stages={100: {"b": 1}})
    loader = make(Mixture("m", {inner: 1, "c": 1}))
    with pytest.raises(TextmixError, match=r"sub-mixture 'inner' from beginning.*stage_unit"):
        loader.set_rates({"a": 1, "c": 1})
    rows(loader, 30)
    loader.set_rates({"a": 1})
    assert tasks_in(rows(loader, 1)[0]) == "a"


@pytest.mark.parametrize("use_cached", [False, True])
def test_inspect_warns_where_a_cap_leaves_a_task_less_than_its_share(tmp_path, use_cached):
    stored_task("a", [10] * 100, tmp_path)
    stored_task("b", [10] * 64, tmp_path)

    def warnings(cap):
        mixture = Mixture("m", {"a": 82, "b": 18}, rate_unit="tokens", max_epochs={"b": cap})
        options = {"sequence_length": {"targets": 20}, "batch_size": 8, "steps": 80}
        report = inspect(mixture, use_cached=use_cached, **options)
        return {warning["kind"]: warning["message"] for warning in report["warnings"]}

    assert warnings(1)["share_missed"].replace("~", "") == "b (5.0% of the tokens, not 18.0%)."
    assert "share_missed" not in warnings(3.5)


@pytest.mark.parametrize("use_cached", [False, True])
def test_inspect_shows_a_stage_at_its_step(tmp_path, use_cached):
    stored_task("a", VARIED, tmp_path)
    stored_task("b", VARIED, tmp_path)
    mixture = Mixture("m", {"a": 1}, stages={30: {"b": 1}}, stage_unit="steps")
    report = inspect(mixture, sequence_length={"targets": 20}, steps=40, use_cached=use_cached)
    assert report["run"]["stage_ends"] == [30, 40]
    assert report["stage_unit"] == "steps"


@pytest.mark.slow
@pytest.mark.parametrize("use_cached", [False, True])
@pytest.mark.parametrize("steps", [10, 14, 19, 30])
def test_a_cap_that_is_lowered_and_raised_again_loses_no_pass(tmp_path, use_cached, steps):
    documents = stored_task("a", VARIED[:200], tmp_path)
    stored_task("b", VARIED, tmp_path)
    options = {"packing": "best_fit", "lanes": 4, "use_cached": use_cached, "batch_size": 16}
    batches = []
    state = None
    for cap, count in [(5, steps), (1, 6), (3, 60)]:
        loader = make(Mixture("m", {"a": 1, "b": 1}, max_epochs={"a": cap}), **options)
        if state:
            loader.set_state(state, allow_changes=True)
        batches += rows(loader, count)
        state = saved(loader)
    given = collections.Counter(token for token in tokens(batches) if task_of(token) == "a")
    assert given == {token: 3 for document in documents.values() for token in document}


@pytest.mark.parametrize("kept", ["early", "late"])
def test_a_task_that_was_reached_twice_goes_on_where_it_was(abc, kept):
    by_name = {
        name: Mixture(name, {"a": 1, other: 1}, rate_unit="tokens")
        for name, other in [("early", "b"), ("late", "c")]
    }
    rates = {mixture: 1 if name == kept else 1e-9 for name, mixture in by_name.items()}
    loader = make(Mixture("m", rates))
    batches = rows(loader, 18)
    for edited in [{by_name[kept]: 1}, {"a": 1, "b": 1}]:
        loader = restored(saved(loader), Mixture("m", edited))
        batches += rows(loader, 8)
    given = [count for name, count in passes(batches).items() if name.startswith("a")]
    assert len(given) > 250
    assert max(given) == 1


@pytest.mark.parametrize("use_cached", [False, True])
def test_the_last_pass_of_a_fractional_cap_gives_that_share_of_the_documents(tmp_path, use_cached):
    stored_task("a", [2] * 1000, tmp_path)

    def given(cap, **options):
        loaders = hosts(Mixture("m", {"a": 1}, max_epochs=cap), use_cached=use_cached, **options)
        return passes(global_rows(loaders)), loaders[0].stats()["tasks"]["a"]

    small, _ = given(0.2, count=1)
    large, stats = given(0.4, count=1, seed=1)
    assert set(large.values()) == {1} and 350 < len(large) < 450
    assert small.keys() < large.keys()
    assert stats["epochs"] == len(large) / 1000
    assert stats["examples_dropped"] == 0

    more, _ = given(2.4, count=4, lanes=4, seed=2)
    assert more == {f"a-{index}": 2 + (f"a-{index}" in large) for index in range(1000)}
    assert set(given(1.0, count=1)[0].values()) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("use_cached", [False, True])
@pytest.mark.parametrize("steps", [1, 3, None])
def test_raising_a_fractional_cap_brings_what_it_left_out(tmp_path, use_cached, steps):
    documents = stored_task("a", [3] * 400, tmp_path)
    options = {"use_cached": use_cached, "lanes": 2, "num_epochs": 3}

    def given(caps):
        loader = make(Mixture("m", {"a": 1}, max_epochs=caps[0]), **options)
        batches = []
        for cap in caps[1:]:
            batches += rows(loader, steps)
            loader = restored(saved(loader), Mixture("m", {"a": 1}, max_epochs=cap), **options)
        return passes(batches + rows(loader))

    assert given([0.4, 1]) == dict.fromkeys(documents, 1)
    assert given([0.2, 0.7, 1.4, 2.5]) == given([2.5])
    assert given([1.5, None]) == dict.fromkeys(documents, 3)


def test_a_fractional_cap_holds_behind_a_sample_fn():
    range_task("a", 10, 400)

    def first(datasets, weights, seed):
        return datasets[0]

    plain = firsts(Mixture("m", {"a": 1}, max_epochs=1.5).get_dataset())
    sampled = firsts(Mixture("m", {"a": 1}, sample_fn=first, max_epochs=1.5).get_dataset())
    assert sorted(sampled) == sorted(plain)
    assert 560 < len(plain) < 640


def test_a_fractional_cap_needs_ids():
    token_task("a", [[2], [3]], [lambda dataset: dataset.take(2)])
    with pytest.raises(TextmixError, match=r"Task 'a'.*needs their ids.*whole number"):
        make(Mixture("m", {"a": 1}, max_epochs=1.5))


@pytest.mark.parametrize("cap", [0, -1, True, "2", float("nan"), float("inf")])
def test_a_cap_must_be_a_number_above_zero(abc, cap):
    with pytest.raises(TextmixError, match="max_epochs must be a number above 0"):
        Mixture("m", {"a": 1}, max_epochs=cap)
