"""Parquet files and Hugging Face datasets."""

import datetime
import decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from textmix import HuggingFaceDataSource, ParquetDataSource, TextmixError


@pytest.fixture
def parquet(write):
    def new_file(columns, **options):
        files = write(b"", "rows.parquet")
        pq.write_table(pa.table(columns), files["train"], **options)
        return files

    return new_file


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return module


def test_numbers_keep_their_types_and_the_rest_becomes_text(parquet, listed):
    columns = {
        "small": pa.array([200], pa.uint8()),
        "half": pa.array([0.5], pa.float32()),
        "label": pa.array(["yes"]).dictionary_encode(),
        "day": [datetime.date(2024, 1, 2)],
        "price": [decimal.Decimal("1.50")],
        "pair": pa.array([[1, 2]], pa.list_(pa.int32(), 2)),
        "tags": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int64())),
    }
    dataset = ParquetDataSource(parquet(columns)).get_dataset("train")
    assert dataset.element_spec["small"] == tf.TensorSpec([], tf.uint8)
    expected = {"small": 200, "half": 0.5, "label": "yes", "day": "2024-01-02", "price": "1.50"}
    assert listed(dataset) == [expected | {"pair": [1, 2], "tags": {"key": ["k"], "value": [1]}}]


def test_a_null_is_a_bad_row_only_in_a_field_that_is_read(parquet, read, skipped):
    files = parquet({"a": ["x", "y", "z"], "b": [[1], [2], [3, None]]}, row_group_size=2)
    with pytest.raises(TextmixError, match=r"rows\.parquet, row 3: the field 'b' is null"):
        read(ParquetDataSource(files))
    assert read(ParquetDataSource(files, ["a"])) == [{"a": "x"}, {"a": "y"}, {"a": "z"}]
    source = ParquetDataSource(files, on_error="skip")
    assert read(source) == [{"a": "x", "b": [1]}, {"a": "y", "b": [2]}]
    assert (skipped(source), source.num_input_examples("train")) == (1, 2)


def test_files_may_differ_in_layout_but_not_in_type(parquet, read):
    first = parquet({"a": ["x"], "b": [1]})["train"]
    alike = parquet({"c": [None], "b": [2], "a": pa.array(["y"], pa.large_string())})["train"]
    assert read(ParquetDataSource({"train": [first, alike]}))[1] == {"a": "y", "b": 2}
    other = parquet({"a": ["y"], "b": [1.5]})["train"]
    with pytest.raises(TextmixError, match="'b' has one type in"):
        read(ParquetDataSource({"train": [first, other]}))


def test_a_file_that_is_not_parquet_is_named(write, read):
    with pytest.raises(TextmixError, match="0-data as Parquet"):
        read(ParquetDataSource(write("a,b\n1,2\n")))


def test_a_document_of_ten_megabytes_is_read_and_one_past_the_limit_refused(parquet, read):
    texts = ["short", "word " * 2_000_000]
    assert read(ParquetDataSource(parquet({"a": texts}))) == [{"a": text} for text in texts]
    with pytest.raises(TextmixError, match=r"row 2: .* limit of 64 MiB"):
        read(ParquetDataSource(parquet({"a": ["short", "a" * (65 << 20)]})))


def test_a_saved_dataset_offers_its_splits(datasets, tmp_path, read):
    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, 1, None]})
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "saved")
    source = HuggingFaceDataSource(tmp_path / "saved")
    assert source.splits == ("train", "test")
    assert read(source, "test") == [{"text": "b", "label": 1}]
    with pytest.raises(TextmixError, match="row 3: the field 'label' is null"):
        read(source)


def test_load_dataset_takes_slices_and_arguments(datasets, parquet, read):
    files = parquet({"text": ["a", "b", "c"], "unused": [1, 2, 3]})
    source = HuggingFaceDataSource(
        "parquet",
        splits={"validation": "train[1:]"},
        fields=["text"],
        load_kwargs={"data_files": str(files["train"])},
    )
    assert read(source, "validation") == [{"text": "b"}, {"text": "c"}]


def test_a_stream_is_refused(datasets, read):
    with pytest.raises(TextmixError, match="streaming"):
        HuggingFaceDataSource("any", load_kwargs={"streaming": True})
    stream = datasets.Dataset.from_dict({"a": [1]}).to_iterable_dataset()
    with pytest.raises(TextmixError, match="is a IterableDataset"):
        read(HuggingFaceDataSource({"train": stream}))
