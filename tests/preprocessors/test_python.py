"""Plain Python steps."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import textmix
from tests.helpers import BYTES, dataset_of, read, texts
from textmix import TextmixError, fingerprints
from textmix.preprocessors import filter_python, map_python, template, tokenize
from textmix.runtime import settings

FEATURES = {"targets": textmix.Feature(BYTES, add_eos=False)}


@pytest.fixture(params=["jsonl", "parquet"])
def task_of(request, tmp_path):
    def make(records, *steps, features=FEATURES):
        path = tmp_path / "data"
        if request.param == "jsonl":
            path.write_text("\n".join(map(json.dumps, records)))
            source = textmix.JsonlDataSource({"train": path})
        else:
            pq.write_table(pa.table({k: [r.get(k) for r in records] for k in records[-1]}), path)
            source = textmix.ParquetDataSource({"train": path})
        return textmix.Task("python", source, features, [*steps, tokenize])

    return make


def in_order(task, **options):
    return texts(task.get_dataset(shuffle=False, **options))


def test_a_function_edits_splits_and_drops_examples(task_of):
    @map_python
    def sentences(example):
        found = [{"targets": f"<{s}>"} for s in re.findall(r"\w+", example["text"])]
        return found[0] if len(found) == 1 else found or None

    task = task_of([{"text": "a. b."}, {"text": "..."}, {"text": "é"}], sentences)
    assert in_order(task) == ["<a>", "<b>", "<é>"]


def test_a_function_gets_null_late_and_nested_fields_as_written(task_of):
    records = [{"text": "a", "tags": []}] * 150
    records += [{"text": None, "tags": [{"id": 1}], "system": "late"}]
    step = map_python(lambda ex: {"targets": f"{ex['text']} {ex['tags']} {ex.get('system')}"})
    assert in_order(task_of(records, step))[-2:] == ["a [] None", "None [{'id': 1}] late"]


def test_a_filter_can_drop_the_nulls_that_a_template_would_refuse(task_of):
    records = [{"text": "a", "url": None}, {"text": None, "url": "x"}, {"text": "c", "url": "y"}]
    with pytest.raises(Exception, match=r"(line|row) 2: the field 'text' is null.*defaults"):
        in_order(task_of(records, template(targets="{text}")))
    task = task_of(records, filter_python(lambda ex: ex["text"]), template(targets="{text}"))
    assert in_order(task) == ["a", "c"]


def test_nulls_pass_from_one_function_to_the_next_and_leave_as_empty_values(task_of):
    records = [{"text": "a", "score": 1}, {"text": "b", "score": None}]
    first = map_python(lambda ex: {**ex, "text": ex["text"].upper()})
    second = map_python(lambda ex: {**ex, "targets": f"{ex['text']}{ex['score']}"})
    found = read(task_of(records, first, second).get_dataset(shuffle=False))
    assert [(ex["targets_pretokenized"], ex["score"]) for ex in found] == [
        (b"A1", 1),
        (b"BNone", 0),
    ]


def test_tokens_come_as_arrays_that_a_function_may_change():
    def reverse(example):
        example["targets"][0] = 9
        return {"targets": example["targets"][::-1], "more": [1, 2]}

    dataset = map_python(reverse)(dataset_of([{"targets": [1, 2, 3]}, {"targets": [4]}]))
    assert [ex["targets"] for ex in read(dataset)] == [[3, 2, 9], [9]]
    assert dataset.element_spec["more"].dtype == np.int32


def test_draws_follow_the_seed_and_the_epoch_but_not_the_shard(task_of):
    step = map_python(lambda ex, rng: {"targets": f"{ex['n']} {rng.integers(1 << 60)}"})
    task = task_of([{"n": n} for n in range(8)], step)
    found = in_order(task, seed=1, num_epochs=2)
    assert len({text.split()[1] for text in found}) == 16
    assert in_order(task, seed=1) == found[:8] != in_order(task, seed=2)
    shards = [in_order(task, seed=1, shard_info=textmix.ShardInfo(i, 2)) for i in range(2)]
    assert sorted(shards[0] + shards[1]) == sorted(found[:8])


@pytest.mark.parametrize("bad", [2, 300])
def test_an_exception_names_the_line_and_keeps_the_traceback(task_of, bad):
    def invert(example):
        return {"targets": str(1 / (example["n"] - bad))}

    task = task_of([{"n": n} for n in range(1, 400)], map_python(invert))
    message = rf"Task 'python'.*data, (line|row) {bad}: step 'invert' failed: ZeroDivisionError"
    with pytest.raises(TextmixError, match=message) as caught:
        list(task.get_dataset(shuffle=False).textmix_plan.open())
    causes = [caught.value]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    assert isinstance(causes[-1], ZeroDivisionError)


@pytest.mark.parametrize(
    "first, later, message",
    [
        ({"x": 1}, {"x": 1.5}, "'x' holds the float 1.5, but its type is int64"),
        ({"x": 1}, {"x": True}, "'x' holds the bool"),
        ({"x": "a"}, {"x": 1}, "'x' holds the int 1, but its type is text"),
        ({"x": [1]}, {"x": [2**40]}, "its type is list of int32"),
        ({"x": [1]}, {"x": np.array([0.5])}, "its type is list of int32"),
        ({"x": 1}, {"x": [1]}, "'x' holds the list"),
        ({}, {"x": 1}, "returns the field 'x'.*output_types"),
        ({}, {"targets": None}, "'targets' is None or missing"),
    ],
)
def test_a_result_of_another_type_is_refused(first, later, message):
    source = textmix.InMemoryDataSource({"train": [{"n": n} for n in range(200)]})
    step = map_python(lambda ex: {"targets": "a", **(later if ex["n"] == 150 else first)})
    with pytest.raises(Exception, match=f"example 150: .*{message}"):
        in_order(textmix.Task("types", source, FEATURES, [step, tokenize]))


def test_stated_types_need_no_result():
    source = textmix.InMemoryDataSource({"train": [{"n": 1}]})
    with pytest.raises(TextmixError, match=r"no result.*output_types"):
        textmix.Task("none", source, FEATURES, [map_python(lambda ex: None)]).get_dataset()
    step = map_python(lambda ex: None, output_types={"targets": list[np.int32]})
    assert in_order(textmix.Task("none", source, FEATURES, [step])) == []


def test_the_fingerprint_follows_the_code_and_survives_the_way_to_a_worker():
    steps = [map_python(lambda ex: ex), filter_python(lambda ex: ex), map_python(lambda ex: {})]
    steps.append(map_python(lambda ex: ex, output_types={"a": int}))
    digests = list(map(fingerprints.digest, steps))
    assert len(set(digests)) == 4
    assert [fingerprints.digest(pickle.loads(settings.dumps(s))) for s in steps] == digests


_SCRIPT = """
import sys, cloudpickle, textmix
from textmix import preprocessors as p
steps = [
    p.filter_python(lambda line: int(line) % 2),
    p.map_python(lambda line: {"targets": line * 2}),
    p.tokenize,
    textmix.CacheDatasetPlaceholder(),
]
features = {"targets": textmix.Feature(textmix.ByteVocabulary(), add_eos=False)}
source = textmix.TextLineDataSource({"train": sys.argv[1] + "/lines"})
steps = cloudpickle.loads(cloudpickle.dumps(steps))
task = textmix.TaskRegistry.add("odd", source, features, steps)
textmix.add_global_cache_dirs([sys.argv[1]])
textmix.cache_task(task, sys.argv[1])
assert task.get_cached_stats("train")["examples"] == 50
converter = textmix.LMFeatureConverter(pack=False)
options = {"sequence_length": {"targets": 4}, "batch_size": 10, "num_epochs": 1}
loader = textmix.Loader(task, feature_converter=converter, **options)
assert len(list(loader)) == 5
assert "tensorflow" not in sys.modules
"""


@pytest.mark.slow
def test_python_steps_are_cached_and_loaded_without_tensorflow(tmp_path):
    (tmp_path / "lines").write_text("\n".join(map(str, range(100))))
    subprocess.run([sys.executable, "-c", _SCRIPT, str(tmp_path)], check=True)
