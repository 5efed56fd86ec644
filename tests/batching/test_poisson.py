import gc

import numpy as np
import pytest
import tensorflow as tf

from textmix import TextmixError
from textmix.batching import TensorflowDataset, batch_size_of, poisson_batches
from textmix.batching.store import SampleStore

Dataset = tf.data.Dataset
SIZE, RATE, STEPS = 50, 0.2, 1000


def fixed_shape_draws(steps=STEPS, seed=1):
    batches = poisson_batches(Dataset.range(SIZE), RATE, SIZE, seed).take(steps)
    return [b.samples[b.weights > 0].tolist() for b in batches.as_numpy_iterator()]


def wrapper_draws():
    wrapped = TensorflowDataset(Dataset.range(SIZE), seed=1)
    epochs = (wrapped.generate_batches(10, poisson=True) for _ in range(STEPS // 5))
    return [inputs.numpy().tolist() for epoch in epochs for inputs, _, _ in epoch]


def shuffle_buffer_draws():
    stream = Dataset.range(SIZE).shuffle(SIZE, seed=0).repeat().as_numpy_iterator()
    sizes = np.random.default_rng(0).binomial(SIZE, RATE, STEPS)
    return [[next(stream) for _ in range(size)] for size in sizes]


def poisson_properties(draws):
    taken = np.array([np.bincount(draw, minlength=SIZE) for draw in draws])
    sizes, coin = taken.sum(axis=1), RATE * (1 - RATE)
    return {
        "binomial sizes": abs(sizes.mean() - 10) < 0.4 and abs(sizes.var() - SIZE * coin) < 1.5,
        "at most once": taken.max() == 1,
        "independent batches": abs((taken[1:] * taken[:-1]).mean() - RATE**2) < 0.005,
        "binomial totals": 0.5 < taken.sum(axis=0).var() / (STEPS * coin) < 1.7,
    }


@pytest.mark.slow
@pytest.mark.parametrize("draws", [fixed_shape_draws, wrapper_draws])
def test_each_sample_enters_each_batch_independently(draws):
    assert [name for name, holds in poisson_properties(draws()).items() if not holds] == []


@pytest.mark.slow
def test_a_shuffle_buffer_imitation_gets_only_the_sizes_right():
    found = poisson_properties(shuffle_buffer_draws())
    assert [name for name, holds in found.items() if holds] == ["binomial sizes"]


def test_the_seed_decides_the_batches():
    assert fixed_shape_draws(5, seed=1) == fixed_shape_draws(5, seed=1)
    assert fixed_shape_draws(5, seed=1) != fixed_shape_draws(5, seed=2)
    assert fixed_shape_draws(5, seed=None) != fixed_shape_draws(5, seed=None)


def test_shapes_are_fixed_and_filler_rows_are_zeros_without_weight():
    samples = Dataset.range(1, 4).map(lambda n: {"ids": tf.fill([n], n), "text": "x", "on": True})
    batches = poisson_batches(samples, 0.5, 4, seed=0)
    assert batches.element_spec.samples["ids"].shape == [4, 3]
    assert batches.element_spec.weights.shape == [4]
    assert batch_size_of(batches) == 4
    counts = set()
    for batch in batches.take(60).as_numpy_iterator():
        count = int(batch.weights.sum())
        counts.add(count)
        rows = batch.samples["ids"].tolist()
        assert all(row in ([1, 0, 0], [2, 2, 0], [3, 3, 3]) for row in rows[:count])
        assert rows[count:] == [[0, 0, 0]] * (4 - count)
        assert batch.samples["text"].tolist() == [b"x"] * count + [b""] * (4 - count)
        assert batch.samples["on"].tolist() == batch.weights.tolist()
    assert counts == {0, 1, 2, 3}


def test_overflow_is_counted_and_favours_no_sample():
    batches = list(poisson_batches(Dataset.range(10), 1, 3, 0).take(300).as_numpy_iterator())
    assert {int(batch.overflow) for batch in batches} == {7}
    kept = np.bincount(np.concatenate([batch.samples for batch in batches]), minlength=10)
    assert 60 < kept.min() <= kept.max() < 120


def test_an_iterator_outlives_its_data_set_and_resumes_from_a_checkpoint(tmp_path):
    iterator = iter(poisson_batches(Dataset.range(30), 0.5, 30, 0))
    gc.collect()
    next(iterator)
    checkpoint = tf.train.Checkpoint(iterator=iterator)
    path = checkpoint.save(tmp_path / "state")
    expected = next(iterator).samples.numpy().tolist()
    checkpoint.restore(path)
    assert next(iterator).samples.numpy().tolist() == expected


@pytest.mark.parametrize(
    ("make", "rate", "message"),
    [
        (lambda: Dataset.range(4), 32, "probability"),
        (lambda: Dataset.range(4), float("nan"), "probability"),
        (lambda: Dataset.range(4).batch(2), 0.5, "already batched"),
        (lambda: Dataset.range(4).repeat(), 0.5, "endless"),
        (lambda: Dataset.range(0), 0.5, "empty"),
        (lambda: Dataset.from_tensors(tf.ragged.constant([[1]])), 0.5, "dense"),
    ],
)
def test_mistakes_are_refused(make, rate, message):
    with pytest.raises(TextmixError, match=message):
        poisson_batches(make(), rate, 4, 0)


def test_data_that_never_ends_is_refused_at_the_memory_limit():
    with pytest.raises(TextmixError, match="limit of 10,000 bytes"):
        SampleStore(Dataset.counter().filter(lambda n: n >= 0), 10_000)
