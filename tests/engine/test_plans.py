"""Promises of the whole engine: results that depend on no setting, and clean processes."""

import gc
import itertools
import textwrap

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import textmix
from tests.helpers import BYTES, NUMBERS, firsts, range_task, read, text_task
from textmix import ShardInfo
from textmix.core import specs, streams
from textmix.core.blocks import Block
from textmix.core.steps import Schema
from textmix.readers.plans import Plan
from textmix.tfdata import bridge


@textmix.map_over_dataset(num_seeds=1)
def crop(example, seed):
    size = tf.random.stateless_uniform([], seed, 0, 12, tf.int32)
    return {"targets": example["targets"][:size]}


def odd(dataset):
    return dataset.filter(lambda example: tf.size(example["targets"]) % 2 == 1)


def twice(dataset):
    return dataset.flat_map(lambda example: tf.data.Dataset.from_tensors(example).repeat(2))


@pytest.fixture
def mixture(tmp_path):
    lines = [f"line {number} of text" for number in range(700)]
    a = text_task("a", tmp_path / "a.txt", lines, after=[crop, odd])
    b = text_task("b", tmp_path / "b.txt", lines[:40], after=[twice, crop])
    return textmix.Mixture("m", {a: 3, b: 1})


def batches(mixture, strategy="best_fit", **options):
    return textmix.get_dataset(
        mixture,
        sequence_length={"targets": 24},
        feature_converter=textmix.LMFeatureConverter(pack=textmix.Packing(strategy, window=300)),
        batch_size=8,
        shuffle=True,
        num_epochs=2,
        **options,
    )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["best_fit", "concat"])
def test_block_size_and_threads_never_change_a_result(mixture, monkeypatch, strategy):
    wanted = read(batches(mixture, strategy))

    @settings(max_examples=5)
    @given(st.integers(1, 300), st.integers(100, 10_000), st.integers(1, 5))
    def check(rows, size, threads):
        monkeypatch.setattr(streams, "BLOCK_ROWS", rows)
        monkeypatch.setattr(streams, "BLOCK_BYTES", size)
        monkeypatch.setenv("TEXTMIX_THREADS", str(threads))
        assert read(batches(mixture, strategy)) == wanted

    check()


@pytest.mark.slow
def test_a_dataset_can_be_iterated_many_times_at_once(mixture):
    dataset = batches(mixture)
    iterators = [dataset.as_numpy_iterator() for _ in range(12)]
    del dataset
    gc.collect()
    for found in zip(*iterators, strict=True):
        assert all(
            (each["decoder_target_tokens"] == found[0]["decoder_target_tokens"]).all()
            for each in found
        )


@pytest.mark.slow
def test_a_checkpoint_of_a_plain_iterator_continues_exactly(mixture, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_ROWS", 64)
    iterator = iter(batches(mixture))
    for _ in range(5):
        next(iterator)
    path = tf.train.Checkpoint(data=iterator).save(tmp_path / "save")
    restored = iter(batches(mixture))
    tf.train.Checkpoint(data=restored).restore(path).assert_consumed()
    wanted, found = (
        [b["decoder_target_tokens"].numpy() for b in it] for it in (iterator, restored)
    )
    assert len(wanted) > 10
    np.testing.assert_array_equal(found, wanted)


def test_a_dataset_works_inside_tf_function():
    @tf.function
    def total(dataset):
        return dataset.reduce(0, lambda so_far, example: so_far + example["targets"][0])

    assert total(textmix.get_dataset(range_task("t", 2, 3))) == 9


def function_source(kind):
    def dataset_fn(split, shuffle_files, seed=None):
        if kind == "generator":
            spec = tf.TensorSpec([], tf.int64)
            numbers = tf.data.Dataset.from_generator(lambda: range(20), output_signature=spec)
        else:
            numbers = tf.data.Dataset.range(20)
        if shuffle_files:
            numbers = numbers.shuffle(20, seed=seed if kind == "seeded" else None)
        return numbers.map(lambda number: {"targets": tf.cast([number + 2], tf.int32)})

    return textmix.FunctionDataSource(dataset_fn, ["train"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["seeded", "unseeded", "generator"])
def test_shards_of_a_users_dataset_never_overlap(kind):
    task = range_task("t", 2, 1).replace(source=function_source(kind))
    hosts = [firsts(task.get_dataset(shard_info=ShardInfo(i, 3), num_epochs=2)) for i in range(3)]
    assert sorted(first for host in hosts for first in host) == sorted([*range(2, 22)] * 2)


def test_a_file_source_reads_each_file_with_the_users_function(tmp_path):
    for index in range(2):
        (tmp_path / f"{index}.txt").write_text("".join(f"{index}{n}\n" for n in range(10)))
    source = textmix.FileDataSource(tf.data.TextLineDataset, {"train": tmp_path / "*.txt"})
    hosts = [read(source.get_dataset(shard_info=ShardInfo(i, 3))) for i in range(3)]
    assert list(map(len, hosts)) == [7, 7, 6]
    assert sorted(int(line) for host in hosts for line in host) == list(range(20))


def test_a_users_source_class_is_called_for_each_shard():
    class Letters(textmix.DataSource):
        def get_dataset(self, split, shuffle=True, seed=None, shard_info=None):
            letters = tf.data.Dataset.from_tensor_slices({"targets": list("abcd")})
            return letters.shard(shard_info.num_shards, shard_info.index) if shard_info else letters

    steps = [textmix.preprocessors.tokenize_and_append_eos]
    task = textmix.Task("t", Letters(["train"]), {"targets": textmix.Feature(BYTES)}, steps)
    assert firsts(textmix.get_dataset(task, shard_info=ShardInfo(1, 2))) == [101, 103]
    assert task.num_input_examples("train") == 4


@pytest.mark.slow
def test_another_process_gives_the_same_batches_and_exits_cleanly(mixture, tmp_path, python):
    iterator = iter(batches(mixture))
    wanted = [next(iterator)["decoder_target_tokens"].numpy().tolist()]
    path = tf.train.Checkpoint(data=iterator).save(tmp_path / "save")
    wanted.append(next(iterator)["decoder_target_tokens"].numpy().tolist())
    script = f"""
        import pathlib, tensorflow as tf, textmix
        from tests.engine.test_plans import batches, crop, odd, twice
        from tests.helpers import text_task

        a = text_task("a", pathlib.Path("a.txt"), after=[crop, odd])
        b = text_task("b", pathlib.Path("b.txt"), after=[twice, crop])
        mixture = textmix.Mixture("m", {{a: 3, b: 1}})
        fresh, restored = iter(batches(mixture).repeat().prefetch(500)), iter(batches(mixture))
        tf.train.Checkpoint(data=restored).restore({path!r})
        print([next(it)["decoder_target_tokens"].numpy().tolist() for it in (fresh, restored)])
        loader = textmix.Loader(mixture, sequence_length={{"targets": 8}}, batch_size=2, lanes=2)
        next(loader)
    """
    done = python("-c", textwrap.dedent(script))
    assert done.stdout.strip() == str(wanted)
    assert "Traceback" not in done.stderr


def python_source(pick):
    def dataset_fn(split, shuffle_files, seed=None):
        numbers = pick(np.arange(2, 42, dtype=np.int32), shuffle_files, seed)
        return tf.data.Dataset.from_tensor_slices({"targets": numbers[:, None]})

    return range_task("t", 2, 1).replace(source=textmix.FunctionDataSource(dataset_fn, ["train"]))


def test_a_shuffle_in_python_makes_no_shards_overlap_and_no_loader():
    task = python_source(lambda rows, shuffle, _: np.random.permutation(rows) if shuffle else rows)
    hosts = [firsts(task.get_dataset(shard_info=ShardInfo(index, 2))) for index in range(2)]
    assert sorted(hosts[0] + hosts[1]) == list(range(2, 42))
    with pytest.raises(textmix.TextmixError, match="could not resume"):
        textmix.Loader(task, sequence_length={"targets": 4}, batch_size=1)


def test_a_small_source_that_samples_with_its_seed_does_so_in_each_epoch():
    task = python_source(lambda rows, _, seed: np.random.default_rng(seed).choice(rows, 2))
    assert len(set(firsts(task.get_dataset(seed=0, num_epochs=5)))) > 4


@pytest.mark.slow
@pytest.mark.parametrize("first", [lambda dataset: dataset, twice])
def test_a_steps_own_seed_holds_for_any_run_and_still_varies_by_epoch(first):
    draw = textmix.map_over_dataset(
        lambda _, seed: {"targets": tf.cast(seed % NUMBERS.vocab_size, tf.int32)}, num_seeds=1
    )
    step = textmix.set_preprocessor_seed(lambda dataset: draw(first(dataset)), 5)
    task = range_task("t", 2, 3, preprocessors=[step])
    one, two = (firsts(textmix.get_dataset(task, seed=seed, num_epochs=3)) for seed in (1, 2))
    assert one == two and len(set(one)) == len(one)


def test_a_stream_stays_open_as_long_as_its_iterator_and_no_longer():
    opened, closed = [], []

    def stream(state):
        opened.append(state)
        try:
            for number in itertools.count(state or 0):
                yield Block.of(pa.array([number])), number + 1
        finally:
            closed.append(state)

    dataset = bridge.as_dataset(Plan(stream, Schema(specs.dense([], tf.int64))))
    iterators = [iter(dataset) for _ in range(10)]
    for step in range(3):
        assert [next(each).numpy() for each in iterators] == [step] * 10
    assert (len(opened), len(closed)) == (10, 0)
    del iterators[1:]
    assert [next(iterators[0]).numpy() for _ in range(200)] == list(range(3, 203))
    assert (len(opened), len(closed)) == (10, 9)
    del iterators, dataset
    gc.collect()
    assert len(closed) == 10
