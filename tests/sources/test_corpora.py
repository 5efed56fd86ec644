"""The public corpora load straight from their files, as the standard library reads them."""

import csv
import gzip
import json

import pytest

import textmix


@pytest.mark.parametrize("split, count", [("train", 29_000), ("val", 1_014)])
def test_multi30k(shared, read, split, count):
    sides = {code: shared / f"corpora/multi30k/{split}.{code}.gz" for code in ("en", "de", "cs")}
    source = textmix.ParallelTextDataSource({"train": sides})
    rows = read(source)
    assert len(rows) == source.num_input_examples("train") == count
    for code, path in sides.items():
        assert [row[code] for row in rows] == gzip.decompress(path.read_bytes()).decode().split(
            "\n"
        )[:count]
    assert sum("\t" in row["de"] for row in rows) == (split == "train")


@pytest.mark.parametrize("split, count", [("train", 7_473), ("test", 1_319)])
def test_gsm8k(shared, read, split, count):
    path = shared / f"corpora/gsm8k/{split}.jsonl"
    source = textmix.JsonlDataSource({"train": path})
    assert source.num_input_examples("train") == count
    assert read(source) == list(map(json.loads, path.read_bytes().splitlines()))


@pytest.mark.parametrize("split, count, multiline", [("train", 10_003, 10), ("test", 3_080, 3)])
def test_banking77(shared, read, split, count, multiline):
    path = shared / f"corpora/banking77/{split}.csv"
    source = textmix.CsvDataSource({"train": path})
    rows = read(source)
    assert len(rows) == source.num_input_examples("train") == count
    assert sum("\n" in row["text"] for row in rows) == multiline
    with path.open(encoding="utf-8") as text:
        assert rows == list(csv.DictReader(text))


@pytest.mark.parametrize("split", ["valid", "test"])
def test_wikitext2(shared, read, split):
    path = shared / f"corpora/wikitext2/{split}.txt"
    lines = path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
    assert read(textmix.TextLineDataSource({"train": path})) == lines
