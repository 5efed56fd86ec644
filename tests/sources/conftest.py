"""Reads sources into plain Python values."""

import importlib
import itertools
import pkgutil

import pytest
import tensorflow as tf

from textmix import files, formats, readers, sources
from textmix.core import specs
from textmix.core.blocks import Count, totals
from textmix.core.shards import WHOLE
from textmix.order import defaults
from textmix.readers import shuffling
from textmix.readers.budgets import Budget


def _texts(value):
    if isinstance(value, dict):
        return {key: _texts(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_texts, value))
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _blocks(source, split="train", shard=WHOLE, shuffle=False, seed=0):
    lane = defaults.one_pass(shuffle=shuffle, seed=seed, shard=shard)
    plan = shuffling.shuffled(source._open_split(split, shard=shard).epochs(lane, Budget())).plan(0)
    for block, _ in plan.open():
        assert block.data.type == specs.empty(plan.schema.spec).type
        yield block


@pytest.fixture(scope="session")
def read():
    """Returns a source's examples, straight from its blocks, which is quick."""

    def examples(*arguments, **options):
        found = _blocks(*arguments, **options)
        return [_texts(row) for block in found for row in block.data.to_pylist()]

    return examples


@pytest.fixture(scope="session")
def skipped():
    """Returns how many bad records a source counts."""
    return lambda source: sum(totals(b.tally, 1)[0, Count.MALFORMED] for b in _blocks(source))


@pytest.fixture(scope="session")
def listed():
    """Returns a dataset's examples."""

    def plain(value):
        if isinstance(value, tf.SparseTensor):
            value = tf.sparse.to_dense(value)
        if isinstance(value, tf.RaggedTensor):
            return value.to_list()
        return value.numpy().tolist() if hasattr(value.numpy(), "tolist") else value.numpy()

    return lambda dataset: [_texts(tf.nest.map_structure(plain, example)) for example in dataset]


@pytest.fixture
def write(tmp_path):
    """Returns a function that writes a new file, and gives it as the split `train`."""
    numbers = itertools.count()

    def new_file(data, name="data"):
        path = tmp_path / f"{next(numbers)}-{name}"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return {"train": path}

    return new_file


@pytest.fixture
def tiny_pieces(monkeypatch):
    """Shrinks the pieces, so that a small file has their edges in every kind of place."""
    packages = [files, formats, readers, sources]
    modules = [m for p in packages for m in pkgutil.walk_packages(p.__path__, f"{p.__name__}.")]
    for found in [importlib.import_module(module.name) for module in modules]:
        if hasattr(found, "PIECE_BYTES"):
            monkeypatch.setattr(found, "PIECE_BYTES", 64)
    monkeypatch.setattr(formats.lines, "_SLACK", 8)
    monkeypatch.setattr(readers.spooling, "_LARGE_PART", 200)
