"""Runs the README's sample, builds a cache, resumes and reads TFDS, for `make test-lowest`."""

import contextlib
import gzip
import itertools
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import textmix
from textmix import preprocessors


def check():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    exec(readme.partition("```python\n")[2].partition("```")[0], {})
    texts = [f"line {number}" for number in range(3000)]
    Path("a.csv.gz").write_bytes(gzip.compress("\n".join(["text", *texts]).encode()))
    pq.write_table(pa.table({"text": texts}), "a.parquet")
    steps = [preprocessors.template(targets="{text}"), preprocessors.tokenize]
    steps += [textmix.CacheDatasetPlaceholder(), preprocessors.append_eos_after_trim]
    features = {"targets": textmix.Feature(textmix.ByteVocabulary())}
    tasks = [
        textmix.Task("csv", textmix.CsvDataSource({"train": "a.csv.gz"}), features, steps),
        textmix.Task("parquet", textmix.ParquetDataSource({"train": "a.parquet"}), features, steps),
    ]
    for task in tasks:
        textmix.cache_task(task, "cache")
    textmix.add_global_cache_dirs(["cache"])
    mixture = textmix.Mixture("both", tasks, 1)
    options = {"sequence_length": {"targets": 64}, "batch_size": 4, "use_cached": True}
    options["feature_converter"] = textmix.LMFeatureConverter()
    first, second = (textmix.Loader(mixture, lanes=2, workers=n, **options) for n in (0, 1))
    next(first)
    first.save("saves")
    second.restore("saves")
    np.testing.assert_equal(*(list(itertools.islice(each, 5)) for each in (first, second)))
    assert "tensorflow" not in sys.modules
    batch = next(iter(textmix.get_dataset(mixture, **options)))
    assert batch["decoder_target_tokens"].shape == (4, 64)


def check_tfds():
    folder = Path(__file__).parent / "fixtures/released/data/small/tfds_tfrecord"
    source = textmix.TfdsDataSource("released_rows:1.0.0", str(folder), ["train"], read_only=True)
    rows = source.get_dataset("train", shuffle=False).as_numpy_iterator()
    assert sorted(int(row["text"].split()[0]) for row in rows) == list(range(20))
    assert textmix.utils.flatten_dict({"a": {"b": 1}}) == {"a/b": 1}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["TEXTMIX_HOME"] = folder
        check()
        check_tfds()
    print(f"Passed with NumPy {np.__version__} and pyarrow {pa.__version__}.")
