import collections

import pytest
import tensorflow as tf

from textmix import TextmixError
from textmix.batching import DataSpecs, TensorflowDataset

Dataset = tf.data.Dataset


def inputs(batches):
    return [batch[0].numpy().tolist() for batch in batches]


def rows():
    return Dataset.range(1, 4).map(lambda n: (tf.fill([n], n), n % 2))


def test_batches_keep_their_order_and_drop_the_remainder_by_default():
    wrapped = TensorflowDataset(Dataset.range(5))
    assert inputs(wrapped.generate_batches(2)) == [[0, 1], [2, 3]]
    assert inputs(wrapped.generate_batches(2, drop_remainder=False)) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"replacement": True}])
def test_ten_samples_make_exactly_three_batches_of_four(options):
    batches = TensorflowDataset(Dataset.range(10)).generate_batches(
        4, drop_remainder=False, **options
    )
    assert list(map(len, inputs(batches))) == [4, 4, 2]


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (lambda n: {"a": (n, n)}, [False, True, True]),
        (lambda n: (n,), [False, True, True]),
        (lambda n: (n, n), [False, False, True]),
        (lambda n: (n, None, n), [False, True, False]),
        (lambda n: collections.namedtuple("Sample", "x y w")(n, n, n), [False, False, False]),
    ],
)
def test_absent_parts_are_none(form, expected, replacement):
    wrapped = TensorflowDataset(Dataset.range(2).map(form))
    (batch,) = wrapped.generate_batches(2, replacement=replacement)
    assert [part is None for part in batch] == expected


def test_padded_and_ragged_modes():
    (padded,) = TensorflowDataset(rows(), batch_mode="padded").generate_batches(3)
    (ragged,) = TensorflowDataset(rows(), batch_mode="ragged").generate_batches(3)
    assert padded[0].numpy().tolist() == [[1, 0, 0], [2, 2, 0], [3, 3, 3]]
    assert ragged[0].to_list() == [[1], [2, 2], [3, 3, 3]]


@pytest.mark.parametrize("mode", ["padded", "ragged"])
def test_poisson_batches_of_unequal_rows_keep_labels_in_step_and_may_be_empty(mode):
    wrapped = TensorflowDataset(rows(), batch_mode=mode, seed=0)
    sizes = set()
    for _ in range(20):
        for ids, labels, _ in wrapped.generate_batches(1, poisson=True):
            found = [[n for n in row if n] for row in ids.numpy().tolist()]
            assert all(row == [len(row)] * len(row) for row in found)
            assert labels.numpy().tolist() == [len(row) % 2 for row in found]
            sizes.add(len(found))
    assert sizes >= {0, 1, 2}


def test_ragged_and_sparse_samples_can_be_drawn():
    sample = {"r": tf.ragged.constant([[1], [2, 3]]), "s": tf.sparse.from_dense([0, 5])}
    wrapped = TensorflowDataset(Dataset.from_tensors(sample).repeat(2))
    ((batch, _, _),) = wrapped.generate_batches(2, replacement=True)
    assert batch["r"].to_list() == [[[1], [2, 3]]] * 2
    assert tf.sparse.to_dense(batch["s"]).numpy().tolist() == [[0, 5]] * 2


@pytest.mark.parametrize("option", ["shuffle", "replacement", "poisson"])
def test_each_call_continues_the_seeded_generator(option):
    def two_epochs():
        wrapped = TensorflowDataset(Dataset.range(20), seed=3)
        return [inputs(wrapped.generate_batches(5, **{option: True})) for _ in range(2)]

    first, second = two_epochs()
    assert first != second
    assert two_epochs() == [first, second]


def test_the_shuffle_buffer_holds_ten_batches_unless_given():
    def first_batch(**options):
        wrapped = TensorflowDataset(Dataset.range(1000), seed=0, **options)
        return inputs(wrapped.generate_batches(10, shuffle=True))[0]

    assert 50 < max(first_batch()) < 110
    assert first_batch(buffer_size=1) == list(range(10))


def test_replacement_draws_from_all_samples_each_time():
    wrapped = TensorflowDataset(Dataset.range(2000), buffer_size=10, seed=0)
    batches = inputs(wrapped.generate_batches(500, replacement=True))
    assert max(batches[0]) > 1900
    assert len(set(batches[0])) < 500
    # 2,000 draws find a share of 1 - 1/e of 2,000 samples.
    assert len({n for batch in batches for n in batch}) == pytest.approx(1264, abs=50)


def test_data_specs():
    assert TensorflowDataset(rows()).get_data_specs() == DataSpecs(3, (None,), {0, 1}, "int64")
    nested = Dataset.from_tensor_slices(({"a": tf.zeros([5, 2, 3])}, tf.zeros([5])))
    expected = DataSpecs(5, {"a": (2, 3)}, None, {"a": "float32"})
    assert TensorflowDataset(nested).get_data_specs() == expected
    tagged = rows().map(lambda ids, _: (ids, ids))
    assert TensorflowDataset(tagged).get_data_specs().classes == {1, 2, 3}
    assert TensorflowDataset(Dataset.range(0)).get_data_specs().n_samples == 0


def test_a_batched_data_set_gives_a_warning():
    with pytest.warns(RuntimeWarning, match="already batched"):
        TensorflowDataset(Dataset.range(4).batch(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TensorflowDataset(rows(), batch_mode="pad"), "Did you mean 'padded'"),
        (lambda: TensorflowDataset(rows(), seed=-1), "seed"),
        (lambda: TensorflowDataset(Dataset.from_tensors((1, 2, 3, 4))), "4 parts"),
        (lambda: TensorflowDataset(rows().repeat()).get_data_specs(), "endless"),
        (lambda: TensorflowDataset(rows()).generate_batches(0), "batch_size"),
        (lambda: TensorflowDataset(rows()).generate_batches(4, poisson=True), "there are 3"),
        (lambda: list(TensorflowDataset(rows()).generate_batches(3)), "batch_mode='padded'"),
        (lambda: list(TensorflowDataset(rows()).generate_batches(3, poisson=True)), "batch_mode"),
    ],
)
def test_mistakes_are_refused(call, message):
    with pytest.raises(TextmixError, match=message):
        call()
