"""Holds this code to the batches, states, checkpoints and caches of the release of format 3.

A failure of a restored run or of a cache is a break for users: mend the code. So is one of a new
run, unless a default was changed on purpose. Then state the released value in the run's options.
If no option gives it, add a fixture that does, or replace the run's line in the section `new` of
`digests.json`.
"""

import re
import types

import pytest
import tensorflow as tf

import textmix
from tests.released.format3 import data, playing, runs, tasks
from tests.released.test_released import assert_holds, skip_without_extras
from textmix.compiler import default_bos, trees
from textmix.core.streams import STATE_VERSION
from textmix.loader import starting
from textmix.migrations import orders

# One or two of each kind, among those that take a small part of a second.
QUICK = re.compile(
    r"""
    source_(text|text_gz|jsonl_skips|csv|parquet|tar|megatron|raw_eos|raw_length|holdout_key)
    | order_(in_order|one_lane|finite|finite_in_order|tiny|more_lanes_than_examples)
    | defaults(_of_token_files_on_hosts)?
    | deal_(1mb_finite_in_order|rare_5mb_2_lanes)
    | cache_(tiny|by_row_2_lanes|by_window_2_lanes|of_format_1)
    | stages_steered | cap_raised | nested_steered | change_of_all_kinds_concat
    | excluded_(later|in_a_cache) | version_(being_taken|long_being_taken|twice_being_taken)
    | from_[12]_(source_text|cached)
    | dataset(_finite_shard|_cache)?
    | holds_values | step_(append_eos|span_corruption|completion|keep) | growing_3
    """,
    re.VERBOSE,
)

# Token files, caches that are read in windows, many Parquet files, and runs with many lanes.
WIDER = re.compile(
    r"""
    megatron | raw_ | npy_ | token_files | window | 210mb | large_dataset_cache | seeded_step
    | small_groups | tgz_16 | (32|64)_lanes | of_(80|512)
    """,
    re.VERBOSE,
)


def marked(names):
    return [
        pytest.param(name, marks=() if QUICK.fullmatch(name) else pytest.mark.slow)
        for name in names
    ]


@pytest.fixture
def released_bos(monkeypatch):
    """Gives a new run the release's default BOS. A restored run must keep that by itself."""
    monkeypatch.setattr(default_bos, "FIRST_FORMAT", STATE_VERSION + 1)


@pytest.fixture
def released_orders(name, monkeypatch):
    """Gives a new run the release's orders, where today's are wider."""

    def choose(is_indexed, reads_fields, **facts):
        return orders.implied(3, is_cached="cache" in name, **facts)

    if WIDER.search(name):
        monkeypatch.setattr(trees, "defaults", types.SimpleNamespace(choose=choose))
    if "token_files" in name:
        monkeypatch.setattr(starting, "_default_lanes", lambda run, phase: 1)


@pytest.fixture(autouse=True)
def has_extras(name):
    skip_without_extras(name)
    if name.startswith("large_huggingface"):
        pytest.importorskip("datasets")


@pytest.mark.parametrize("name", marked(playing.pinned_among("restored", runs.RUNS)))
def test_a_restored_run_gives_the_released_batches(name, released_store):
    outcome = playing.from_its_save(runs.RUNS[name], released_store, data.FOLDER / "states" / name)
    assert outcome == playing.pinned("restored", name)


@pytest.mark.parametrize("name", marked(playing.pinned_among("new", runs.RUNS)))
def test_a_new_run_gives_the_released_batches(name, released_store, released_bos, released_orders):
    assert playing.from_the_start(runs.RUNS[name], released_store) == playing.pinned("new", name)


@pytest.mark.parametrize("name", marked(name for name, run in runs.RUNS.items() if run.origin))
def test_a_state_of_an_earlier_format_goes_on_as_in_the_release(name, released_store):
    outcome = playing.from_the_start(runs.RUNS[name], released_store)
    assert outcome == playing.pinned("migrated", name)


@pytest.mark.parametrize("name", marked(runs.DATASETS))
def test_a_new_dataset_gives_the_released_elements(
    name, released_store, released_bos, released_orders
):
    dataset = runs.DATASETS[name]
    outcome = playing.taken(dataset.iterator(released_store), dataset.step + dataset.count)
    assert outcome == playing.pinned("new", name)


@pytest.mark.parametrize(
    "name", marked(name for name, dataset in runs.DATASETS.items() if dataset.is_checkpointed)
)
def test_a_restored_iterator_gives_the_released_elements(name, released_store):
    dataset = runs.DATASETS[name]
    iterator = dataset.iterator(released_store)
    path = released_store.unpacked("checkpoints", name) / "iterator"
    tf.train.Checkpoint(data=iterator).read(str(path)).assert_consumed()
    assert playing.taken(iterator, dataset.count) == playing.pinned("restored", name)


@pytest.mark.parametrize("name", marked(tasks.CACHES))
def test_a_released_cache_is_fresh_and_gives_its_examples(name, released_store, tmp_path):
    task = playing.made(tasks.CACHES[name], released_store)
    data.unpack("caches", name, tmp_path)
    textmix.set_global_cache_dirs([str(tmp_path)])
    wanted = playing.pinned("caches", name)
    assert playing.cached_examples(task)["batches"] == wanted["batches"]
    assert_holds(task.get_cached_stats(), wanted["stats"])

    manifest = tmp_path / task.name / "manifest.json"
    released = manifest.read_bytes()
    textmix.cache_task(task, str(tmp_path), base_seed=7)
    assert manifest.read_bytes() == released
