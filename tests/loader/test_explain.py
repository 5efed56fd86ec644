import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import textmix
from tests.helpers import BYTES
from tests.loader.numbered import make, numbered_task, rows, saved, task_of
from textmix import Mixture, Packing, TextmixError
from textmix import preprocessors as steps
from textmix.cli.main import main

TEXTS = [f"text {number} " + "x" * (number % 40) for number in range(300)]


def write_jsonl(path, opener=open):
    lines = [json.dumps({"text": text}) + "\n" * (1 + n % 3) for n, text in enumerate(TEXTS)]
    with opener(path, "wt") as out:
        out.writelines(lines)
    starts = np.cumsum([1] + [line.count("\n") for line in lines])
    return textmix.JsonlDataSource({"train": path}), dict(zip(starts.tolist(), TEXTS, strict=False))


def write_csv(path):
    texts = [text.replace(" ", "\n", n % 2) for n, text in enumerate(TEXTS)]
    path.write_text("text,n\n" + "".join(f'"{text}",1\n' for text in texts))
    starts = np.cumsum([2] + [1 + text.count("\n") for text in texts])
    return textmix.CsvDataSource({"train": path}), dict(zip(starts.tolist(), texts, strict=False))


def write_parquet(path):
    pq.write_table(pa.table({"text": TEXTS}), path, row_group_size=70)
    return textmix.ParquetDataSource({"train": path}), dict(enumerate(TEXTS, 1))


WRITERS = {
    "a.jsonl": write_jsonl,
    "b.jsonl.gz": lambda path: write_jsonl(path, gzip.open),
    "c.csv": write_csv,
    "d.parquet": write_parquet,
}


@pytest.fixture
def corpus(tmp_path):
    texts = {}
    for name, write in WRITERS.items():
        source, texts[str(tmp_path / name)] = write(tmp_path / name)
        own = [
            steps.template(targets="{text}"),
            steps.tokenize,
            textmix.CacheDatasetPlaceholder(),
            lambda dataset: steps.filter_by_length(dataset, min_length={"targets": 12}),
        ]
        textmix.TaskRegistry.add(name[0], source, {"targets": textmix.Feature(BYTES, False)}, own)
    inner = Mixture("inner", {"a": 1, "b": 1}, stages={8: {"a": 1, "b": 2}}, stage_unit="steps")
    return Mixture("all", {inner: 2, "c": 1, "d": 1}, rate_unit="tokens"), texts


@pytest.mark.parametrize("use_cached", [False, True])
@pytest.mark.parametrize(
    "packing", [Packing("concat"), Packing(window=40, overflow="split"), False]
)
def test_the_named_line_holds_each_segments_text(corpus, tmp_path, packing, use_cached):
    mixture, texts = corpus
    for task in mixture.tasks if use_cached else ():
        textmix.cache_task(task, tmp_path / "cache")
    textmix.add_global_cache_dirs([tmp_path / "cache"])
    loader, seen = make(mixture, packing, length=32, lanes=2, use_cached=use_cached), set()
    batches = rows(loader, 40)
    state = saved(loader)
    for step in (0, 7, 20, None):
        batch, covered = np.array(batches[-1 if step is None else step]), 0
        for each in loader.explain(step):
            assert (
                BYTES.decode(batch[each.row, each.start : each.stop]) in texts[each.path][each.line]
            )
            assert (each.feature, each.task) == ("targets", each.path.rpartition("/")[2][0])
            covered, seen = covered + each.stop - each.start, seen | {each.task}
        assert covered == np.count_nonzero(batch)
    assert seen == set("abcd")
    assert saved(loader) == state


def test_a_segment_names_its_epoch_and_both_features_of_a_pair():
    source = textmix.InMemoryDataSource({"train": [{"inputs": "abc", "targets": "de"}]})
    features = dict.fromkeys(["inputs", "targets"], textmix.Feature(BYTES, False))
    task = textmix.Task("pair", source, features, [steps.tokenize])
    converter, lengths = textmix.EncDecFeatureConverter(), {"inputs": 7, "targets": 7}
    loader = textmix.Loader(
        task, sequence_length=lengths, feature_converter=converter, batch_size=1
    )
    assert loader.explain(1) == [
        textmix.Segment(0, start, stop, feature, "pair", None, 1, epoch, id="1", step=1)
        for start, stop, feature, epoch in [
            (0, 3, "inputs", 2),
            (3, 6, "inputs", 3),
            (0, 2, "targets", 2),
            (2, 4, "targets", 3),
        ]
    ]


def test_explain_refuses_a_batch_that_does_not_exist():
    numbered_task("a", [5] * 20)
    loader = make("a", num_epochs=1)
    with pytest.raises(TextmixError, match="no batch yet"):
        loader.explain()
    with pytest.raises(TextmixError, match="ends after 1 steps"):
        loader.explain(1)


@pytest.mark.parametrize("packing", ["concat", "best_fit", False])
def test_task_ids_name_the_task_of_each_position_and_change_nothing_else(packing):
    for name in "abc":
        numbered_task(name, [2 + index % 9 for index in range(40)])
    mixture = Mixture("m", {"c": 1, "b": 0, "a": 2})
    loader = make(mixture, packing, task_ids=True, lanes=2, num_epochs=1)
    batches = list(loader)
    assert loader.task_names == ("a", "b", "c")
    for batch in batches:
        targets = batch["decoder_target_tokens"].tolist()
        wanted = [
            ["abc".index(task_of(token)) if token else -1 for token in row] for row in targets
        ]
        assert batch["task_ids"].tolist() == wanted
    assert rows(batches) == rows(make(mixture, packing, lanes=2, num_epochs=1))


@pytest.mark.parametrize("packing", [Packing("concat"), Packing("in_order", overflow="split")])
def test_a_continued_document_starts_with_its_previous_token_and_not_bos(packing):
    source = textmix.InMemoryDataSource({"train": [{"targets": [11, 12, 13, 14, 15, 16]}]})
    task = textmix.Task("t", source, {"targets": textmix.Feature(BYTES, False)})
    converter = textmix.LMFeatureConverter(pack=packing, bos_id=99)
    found = textmix.get_dataset(task, sequence_length={"targets": 3}, feature_converter=converter)
    inputs = [row["decoder_input_tokens"].tolist() for row in found.as_numpy_iterator()]
    assert inputs == [[99, 11, 12], [13, 14, 15]]


def test_trace_prints_a_saved_runs_batch_across_a_change_of_rates(corpus, tmp_path, capsys):
    textmix.MixtureRegistry.add_provider("all", corpus[0])
    loader = make("all", Packing(window=77, overflow="split"), length=32, lanes=2)
    for rates in ({"a": 1, "c": 1}, {"d": 1}):
        rows(loader, 3)
        loader.save(tmp_path / "saves")
        loader.set_rates(rates)
    flags = ["--module_import=tests.helpers", f"--state_dir={tmp_path / 'saves'}", "--step=4"]
    assert main(["trace", *flags]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"row {s.row}  targets[{s.start}:{s.stop}]  {s.task}  epoch 0  {s.path}:{s.line}"
        for s in loader.explain(4)
    ]
