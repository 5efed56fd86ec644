import json
import logging

import fsspec
import numpy as np
import pytest
import tensorflow as tf

from textmix import TextmixError, metrics
from textmix.evaluation.loggers import (
    JSONLogger,
    PyLoggingLogger,
    TensorAndNumpyEncoder,
    TensorBoardLogger,
)

VALUES = {
    "scalar": metrics.Scalar(np.float32(0.5)),
    "text": metrics.Text("hi"),
    "image": metrics.Image(np.zeros([1, 2, 2, 3])),
    "audio": metrics.Audio(np.zeros([1, 8, 1])),
    "histogram": metrics.Histogram(np.arange(9), bins=3),
    "generic": metrics.Generic(np.ones(2), tf.compat.v1.SummaryMetadata(display_name="mine")),
}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_json_gains_a_line_for_each_step_and_reports_what_it_leaves_out(tmp_path, caplog):
    for step in (3, None):
        JSONLogger(tmp_path / "new")("c4:v2.1", step, VALUES, None, None, None)
    assert lines(tmp_path / "new" / "c4:v2.1-metrics.jsonl") == [
        {"step": 3, "scalar": 0.5, "text": "hi"},
        {"step": -1, "scalar": 0.5, "text": "hi"},
    ]
    assert "['audio', 'generic', 'histogram', 'image']" in caplog.text


def test_json_appends_in_a_store_that_is_not_local(tmp_path):
    for step in (1, 2):
        JSONLogger(f"memory://{tmp_path.name}")("t", step, {}, None, None, None)
    written = fsspec.filesystem("memory").cat(f"{tmp_path.name}/t-metrics.jsonl")
    assert written == b'{"step": 1}\n{"step": 2}\n'


@pytest.mark.parametrize("limit", [None, 1, 0])
def test_json_writes_the_examples_up_to_the_limit(tmp_path, limit):
    dataset = tf.data.Dataset.from_tensor_slices({"x": ["é", "b"]})
    inferences = {"prediction": ["p", object()], "aux_value": {"n": np.array([1, 2])}}
    JSONLogger(tmp_path, write_n_results=limit)("t", 3, {}, dataset, inferences, ["c", "d"])
    expected = [
        {"input": {"x": "é"}, "target": "c", "prediction": "p", "aux_n": 1},
        {"input": {"x": "b"}, "target": "d", "aux_n": 2},
    ]
    path = tmp_path / "t-000003.jsonl"
    assert (lines(path) if path.exists() else []) == expected[:limit]


def test_the_encoder_handles_tensors_bytes_and_long_arrays():
    values = [tf.constant([1.5]), tf.ragged.constant([[1], []]), b"\xff", np.True_, np.arange(40)]
    assert json.loads(json.dumps(values, cls=TensorAndNumpyEncoder)) == [
        [1.5],
        [[1], []],
        "\\xff",
        True,
        "ndarray(shape=(40,), dtype=int64); summary: 0, 1, 2, 3, 4 ... 35, 36, 37, 38, 39",
    ]


def test_tensorboard_gets_every_kind_of_value(tmp_path):
    TensorBoardLogger(tmp_path)("t", 7, VALUES, None, None, None)
    (path,) = (tmp_path / "t").iterdir()
    events = [tf.compat.v1.Event.FromString(r.numpy()) for r in tf.data.TFRecordDataset(path)]
    found = {v.tag: v for event in events if event.step == 7 for v in event.summary.value}
    assert {tag: value.metadata.plugin_data.plugin_name for tag, value in found.items()} == {
        "eval/scalar": "scalars",
        "eval/text": "text",
        "eval/image": "images",
        "eval/audio": "audio",
        "eval/histogram": "histograms",
        "eval/generic": "",
    }
    assert tf.make_ndarray(found["eval/scalar"].tensor) == 0.5
    assert tf.make_ndarray(found["eval/histogram"].tensor)[:, 2].tolist() == [3, 3, 3]


def test_python_logging_gets_a_line_for_each_metric(caplog):
    with caplog.at_level(logging.INFO, logger="absl"):
        PyLoggingLogger("unused")("t", 7, VALUES, None, None, None)
    assert caplog.messages[:3] == [
        "t/scalar at step 7: 0.5",
        "t/text at step 7: hi",
        "t/image at step 7: (Image)",
    ]


@pytest.mark.parametrize("logger", [JSONLogger, TensorBoardLogger])
def test_a_task_name_cannot_leave_the_folder(tmp_path, logger):
    with pytest.raises(TextmixError, match="cannot name a log file"):
        logger(tmp_path / "logs")("../t", 1, {}, None, None, None)
    assert list(tmp_path.iterdir()) == []
