"""The files that every library reads, made from the public corpora."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

RATES = {"de": 29_000, "cs": 29_000, "gsm8k": 7_473}
PREFIXES = {
    "de": "translate English to German: ",
    "cs": "translate English to Czech: ",
    "gsm8k": "question: ",
}
PAIR_LENGTHS = {"inputs": 512, "targets": 512}
LM_LENGTHS = {"targets": 2048}
BATCH_SIZE = 32
COPIES = 20


def _write_pairs(path: Path, pairs: list[tuple[str, str]]) -> None:
    cleaned = [[" ".join(text.split()) for text in pair] for pair in pairs]
    path.write_text("".join(f"{left}\t{right}\n" for left, right in cleaned))


def prepare(corpora: Path, work: Path, model: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    (work / "spiece.model").write_bytes(model.read_bytes())
    captions = {
        name: gzip.decompress((corpora / f"multi30k/train.{name}.gz").read_bytes()).decode()
        for name in ("en", "de", "cs")
    }
    for name in ("de", "cs"):
        sides = (captions[side].removesuffix("\n").split("\n") for side in ("en", name))
        _write_pairs(work / f"{name}.1.tsv", list(zip(*sides, strict=True)))
    with (corpora / "gsm8k/train.jsonl").open() as records:
        sums = [(each["question"], each["answer"]) for each in map(json.loads, records)]
    _write_pairs(work / "gsm8k.1.tsv", sums)
    pages = [path.read_text().split("\n") for path in sorted(corpora.glob("wikitext2/*.txt"))]
    paragraphs = [line for page in pages for line in page if line.strip()]
    (work / "wiki.1.txt").write_text("".join(f"{line}\n" for line in paragraphs))
    (work / "wiki.1.jsonl").write_text("".join(json.dumps({"text": p}) + "\n" for p in paragraphs))
    pyarrow.parquet.write_table(pa.table({"text": paragraphs}), work / "wiki.1.parquet")


def path(work: Path, name: str, ending: str, copies: int = 1) -> Path:
    """Returns a file with some copies of the data, which is written if need be."""
    found = work / f"{name}.{copies}.{ending}"
    if not found.exists():
        content = (work / f"{name}.1.{ending}").read_bytes()
        with found.open("wb") as out:
            out.writelines([content] * copies)
    return found


def lines(work: Path, name: str, ending: str) -> list[str]:
    return path(work, name, ending).read_text().removesuffix("\n").split("\n")


def pairs(work: Path, name: str) -> list[tuple[str, str]]:
    split = (line.split("\t") for line in lines(work, name, "tsv"))
    return [(PREFIXES[name] + left, right) for left, right in split]


def small_files(work: Path, count: int, size: int) -> list[Path]:
    """Returns files of `size` pairs each."""
    (folder := work / f"small{size}").mkdir(exist_ok=True)
    found, every = [folder / f"{index}.tsv" for index in range(count)], lines(work, "de", "tsv")
    for index, file in enumerate(found):
        if not file.exists():
            file.write_text("".join(f"{line}\n" for line in every[index * 25 : index * 25 + size]))
    return found
