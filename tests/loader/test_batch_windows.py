"""The size of windows and of blocks changes no result."""

import itertools

import numpy as np
import pytest

import textmix
from tests.loader.numbered import make, numbered_task, saved
from textmix.core import streams
from textmix.loader import batch_windows


def listed(loader, count=None):
    batches = itertools.islice(loader, count)
    return [({k: v.tolist() for k, v in each.items()}, loader.stats()) for each in batches]


@pytest.mark.parametrize("seed", range(8))
def test_batches_counts_traces_and_states_depend_on_no_stretch_size(seed, monkeypatch):
    random = np.random.default_rng(seed)
    for name in "ab":
        numbered_task(name, random.choice([1, 5, 16, 33, 64, 300, 999], 12))
    textmix.MixtureRegistry.add("m", ["a", "b"], 1, rate_unit=["examples", "tokens"][seed % 2])
    packing = textmix.Packing("concat", max_segments=[None, 2][seed // 2 % 2])
    stop = int(random.integers(1, 12))

    def run(first_size, later_size):
        monkeypatch.setattr(batch_windows, "FILLED_POSITIONS", first_size)
        first = make("m", packing, num_epochs=1, seed=seed)
        found = [listed(first, stop), first.explain(stop - 1)]
        monkeypatch.setattr(batch_windows, "FILLED_POSITIONS", later_size)
        later = make("m", packing, num_epochs=1, seed=seed)
        later.set_state(saved(first))
        found += listed(later, 3)
        later.set_rates({"a": 1, "b": 3})
        return found + listed(later)

    expected, small = run(1 << 20, 1 << 20), int(random.integers(1, 400))
    if seed >= 4:
        monkeypatch.setattr(streams, "BLOCK_ROWS", 2)
    assert run(small, 1 << 20) == expected
    assert run(1 << 20, small) == expected
