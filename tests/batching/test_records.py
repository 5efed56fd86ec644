import pytest
import tensorflow as tf

from textmix import TextmixError
from textmix.batching import TfRecordsProcessor, create_int_feature


class Numbers(TfRecordsProcessor):
    def map_fn(self, raw_record):
        return tf.io.parse_example(raw_record, {"n": tf.io.FixedLenFeature([], tf.int64)})["n"]


def write(path, numbers):
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for number in numbers:
            features = tf.train.Features(feature={"n": create_int_feature([number])})
            writer.write(tf.train.Example(features=features).SerializeToString())


def read(dataset):
    return [batch.tolist() for batch in dataset.as_numpy_iterator()]


def test_every_record_file_of_every_folder_is_read_once(tmp_path):
    write(tmp_path / "a[1]" / "x.tfrecord", [0, 1, 2])
    write(tmp_path / "b" / "y.tfrecord-00000-of-00001", [3, 4])
    (tmp_path / "b" / "notes.txt").write_text("not a record")
    processor = Numbers([tmp_path / "a[1]", tmp_path / "b", tmp_path / "b"], 2, n_parallel_reads=1)
    assert read(processor.create_tf_dataset(is_training=False)) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("files", [1, 2, 3])
def test_two_input_pipelines_share_the_records_without_overlap(tmp_path, files):
    for number in range(files):
        write(tmp_path / f"{number}.tfrecord", range(number, 30, files))
    processor = Numbers(tmp_path, 4, repeat=False)
    shares = [
        [n for batch in read(processor.create_tf_dataset(True, context)) for n in batch]
        for context in (tf.distribute.InputContext(2, 0, 2), tf.distribute.InputContext(2, 1, 2))
    ]
    assert sorted(shares[0] + shares[1]) == list(range(30))
    assert list(map(len, shares)) == [15, 15]


def test_a_strategy_can_distribute_the_data_set(tmp_path):
    write(tmp_path / "x.tfrecord", range(4))
    distributed = tf.distribute.OneDeviceStrategy("/cpu:0").distribute_datasets_from_function(
        lambda context: Numbers(tmp_path, 2).create_tf_dataset(False, context)
    )
    assert [batch.numpy().tolist() for batch in distributed] == [[0, 1], [2, 3]]


def test_a_subclass_batches_in_its_own_way(tmp_path):
    class Whole(Numbers):
        def batch_fn(self, dataset):
            return dataset.batch(self.batch_size, drop_remainder=True)

    write(tmp_path / "x.tfrecord", range(5))
    processor = Whole(tmp_path, 2, shuffle=False, map_before_batch=True, skip_steps=1)
    assert read(processor.create_tf_dataset().take(3)) == [[2, 3], [0, 1], [2, 3]]


def test_a_folder_without_records_is_an_error(tmp_path):
    with pytest.raises(TextmixError, match=r"no \.tfrecord file"):
        Numbers(tmp_path, 2).create_tf_dataset()
