"""`textmix.torch.Dataset` in one process."""

import json

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import textmix.torch
from tests import lines
from textmix import ShardInfo, TextmixError
from textmix.torch import Dataset


@pytest.fixture(autouse=True)
def files(tmp_path):
    lines.write(tmp_path)


@pytest.mark.parametrize("name", ["short", "lines"])
@pytest.mark.parametrize("use_cached", [False, True])
def test_each_loop_has_a_new_order_and_a_state_restores_in_any_loop(name, use_cached):
    def make():
        return Dataset(lines.loader(name, batch_size=2, num_epochs=1, use_cached=use_cached))

    dataset = make()
    loops = [lines.rows(DataLoader(dataset, batch_size=None)) for _ in range(4)]
    orders = [lines.texts(loop) for loop in loops]
    assert len(set(map(tuple, orders))) == 4
    assert all(sorted(order) == sorted(set(orders[0])) for order in orders)

    dataset = make()
    lines.rows(dataset)
    at_the_end = dataset.state_dict()
    lines.rows(dataset, 2)
    within = dataset.state_dict()
    for state, rest in [(at_the_end, loops[1]), (within, loops[1][2:])]:
        restored = make()
        restored.load_state_dict(state)
        assert [lines.rows(restored), lines.rows(restored)] == [rest, loops[2]]


def test_hosts_and_workers_agree_on_the_second_loop():
    def second_loop(**options):
        with lines.loader(num_epochs=1, lanes=2, **options) as loader:
            dataset = Dataset(loader)
            lines.rows(dataset)
            return lines.rows(dataset)

    hosts = [second_loop(shard_info=ShardInfo(host, 2)) for host in range(2)]
    assert lines.joined(hosts) == second_loop() == second_loop(workers=1)


def test_a_dataset_that_does_not_shuffle_repeats_its_order():
    dataset = Dataset(lines.loader(num_epochs=1, shuffle=False))
    assert lines.rows(dataset) == lines.rows(dataset) != []


def test_the_next_loop_keeps_the_last_rates_and_shape():
    loader = lines.loader(num_epochs=1)
    next(loader)
    loader.set_shape(batch_size=2)
    loader.set_rates({"long": 1})
    dataset = Dataset(loader)
    lines.rows(dataset)

    second_loop = lines.rows(dataset)
    assert {len(batch) for batch in second_loop} == {2}
    assert [text.split()[0] for text in lines.texts(second_loop)] == ["long"] * lines.LINES


def test_the_next_loop_reads_the_version_of_a_cache_that_has_joined(tmp_path):
    def make():
        return Dataset(lines.loader("short", num_epochs=1, use_cached=True))

    dataset = make()
    lines.rows(dataset, 1)
    (tmp_path / "short.txt").write_text("new\nnewer")
    textmix.cache_task("short", tmp_path / "cache")

    restored = make()
    restored.load_state_dict(dataset.state_dict(), allow_changes=True)
    lines.rows(restored)
    assert sorted(lines.texts(lines.rows(restored))) == ["new", "newer"]


def test_a_distributed_checkpoint_takes_changes_that_the_dataset_allows(tmp_path):
    saved = Dataset(lines.loader())
    lines.rows(saved, 2)
    dcp.save({"data": saved}, checkpoint_id=tmp_path / "checkpoint")

    edited = Dataset(lines.loader("short"), allow_changes=True)
    dcp.load({"data": edited}, checkpoint_id=tmp_path / "checkpoint")
    assert edited.loader.step == 2
    assert {text.split()[0] for text in lines.texts(lines.rows(edited, 3))} == {"short"}


def test_a_stateful_dataloader_resumes_exactly(tmp_path):
    def make():
        return StatefulDataLoader(
            Dataset(lines.loader(shard_info=ShardInfo(1, 2))), batch_size=None
        )

    first = make()
    before = lines.rows(first, 5)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second = make()
    second.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert before + lines.rows(second, 5) == lines.rows(make(), 10)


def test_a_released_state_dict_loads_alone_or_in_a_list():
    hosts = [lines.loader(shard_info=ShardInfo(host, 2)) for host in range(2)]
    states = [{"loader": json.dumps(host.get_state()), "finished": False} for host in hosts]
    expected = [lines.rows(host, 3) for host in hosts]

    second = Dataset(lines.loader(shard_info=ShardInfo(1, 2)))
    second.load_state_dict(states[1])
    both = Dataset(lines.loader())
    both.load_state_dict(states)
    assert lines.rows(second, 3) == expected[1]
    assert lines.rows(both, 3) == lines.joined(expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_of_one_lane_loads_where_the_default_is_a_lane_a_rank(tmp_path):
    saved = Dataset(lines.loader(lanes=1, shard_info=ShardInfo(1, 2)))
    lines.rows(saved, 3)
    dcp.save({"data": saved}, checkpoint_id=tmp_path / "checkpoint")

    restored = Dataset(lines.loader(shard_info=ShardInfo(1, 2)))
    assert set(restored.state_dict()) == {"shard_1_of_2", "finished"}
    dcp.load({"data": restored}, checkpoint_id=tmp_path / "checkpoint")
    assert lines.rows(restored, 3) == lines.rows(saved, 3)

    dcp.save({"data": restored}, checkpoint_id=tmp_path / "later")
    again = Dataset(lines.loader(shard_info=ShardInfo(1, 2)))
    dcp.load({"data": again}, checkpoint_id=tmp_path / "later")
    assert lines.rows(again, 3) == lines.rows(saved, 3)


def test_a_rank_that_a_restore_leaves_with_some_lanes_saves_them_under_its_own_key():
    dataset = Dataset(lines.loader(use_cached=True, shard_info=ShardInfo(1, 2)))
    assert set(dataset.state_dict()) == {"loader", "finished"}
    dataset.load_state_dict(Dataset(lines.loader(use_cached=True, lanes=2)).state_dict())
    assert set(dataset.state_dict()) == {"loader", "shard_1_of_2", "finished"}


@pytest.mark.parametrize("state", [None, [], {}, {"loader": "{", "finished": False}])
def test_what_is_no_state_is_refused(state):
    with pytest.raises(TextmixError, match=r"Expected what|damaged"):
        Dataset(lines.loader()).load_state_dict(state)


def test_readers_that_would_repeat_or_skip_batches_are_refused():
    dataset = Dataset(lines.loader())
    with pytest.raises(TextmixError, match="num_workers=0"):
        list(DataLoader(dataset, batch_size=None, num_workers=1))

    prepared = accelerate.Accelerator(cpu=True).prepare(DataLoader(dataset, batch_size=None))
    with pytest.raises(TextmixError, match=r"out of accelerator\.prepare"):
        next(iter(prepared))
    assert dataset.loader.step == 0
    assert next(iter(dataset))["labels"].dtype == torch.int64


def test_the_launchers_variables_give_the_shard_before_a_group_exists(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    monkeypatch.delenv("RANK", raising=False)
    assert textmix.torch.shard_info() == ShardInfo(0, 1)

    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(TextmixError, match="RANK is not set"):
        textmix.torch.shard_info()
    monkeypatch.setenv("RANK", "3")
    assert textmix.torch.shard_info() == ShardInfo(3, 4)
    with pytest.raises(TextmixError, match="Expected a process group"):
        textmix.torch.shard_info("dp")
