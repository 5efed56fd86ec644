"""Holds `textmix.torch.Dataset` to the batches and the states of the release of format 3."""

import json

import pytest

from tests.released.format3 import data, playing, torch_runs


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize("name", torch_runs.RUNS)
def test_a_new_dataset_gives_the_released_batches(name, tmp_path):
    outcome, _ = torch_runs.from_the_start(name, data.Store(tmp_path))
    assert outcome == playing.pinned("new", name)


@pytest.mark.parametrize("name", torch_runs.RUNS)
def test_a_restored_dataset_gives_the_released_batches(name, tmp_path):
    states = json.loads((data.FOLDER / "torch" / f"{name}.json").read_bytes())
    outcome = torch_runs.from_its_states(name, data.Store(tmp_path), states)
    assert outcome == playing.pinned("restored", name)
