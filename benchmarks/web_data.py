"""The files of the workloads `web` and `chat`, made from a folder of JSON Lines corpora."""

import gzip
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet

LENGTH, BATCH_SIZE = 2048, 32
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS, EOS_ID = "<|endoftext|>", 50256
_CHAT_COPIES = 8


def prepare(corpora: Path, web: Path, work: Path) -> None:
    """`web` has a folder for each corpus, with files whose records have a `text`."""
    gpt2 = huggingface_hub.hf_hub_download("openai-community/gpt2", "tokenizer.json")
    shutil.copyfile(gpt2, work / "gpt2.json")
    for path in sorted(web.glob("*/*.jsonl")):
        for ending in ("jsonl", "jsonl.gz", "jsonl.zst", "parquet"):
            made = work / "web" / ending / path.parent.name / f"{path.stem}.{ending}"
            if not made.exists():
                made.parent.mkdir(parents=True, exist_ok=True)
                made.write_bytes(_converted(path.read_bytes(), ending))
    with (corpora / "gsm8k/train.jsonl").open() as records:
        sums = [
            [
                {"role": "user", "content": r["question"]},
                {"role": "assistant", "content": r["answer"]},
            ]
            for r in map(json.loads, records)
        ]
    chats = [sum(sums[at : at + at % 4 + 1], []) for at in range(len(sums))]  # noqa: RUF017
    lines = "".join(json.dumps({"messages": each}) + "\n" for each in chats)
    (work / "chats.jsonl").write_text(lines * _CHAT_COPIES)


def _converted(content: bytes, ending: str) -> bytes:
    if ending == "parquet":
        table = pa.Table.from_pylist(list(map(json.loads, content.splitlines())))
        pyarrow.parquet.write_table(table, out := pa.BufferOutputStream(), row_group_size=1000)
        return out.getvalue().to_pybytes()
    if ending == "jsonl.zst":
        return pa.compress(content, "zstd", asbytes=True)
    return gzip.compress(content, 6) if ending == "jsonl.gz" else content


def fastokens(work: Path) -> Any:
    """Returns GPT-2's tokenizer in fastokens, which needs the model's type stated."""
    import fastokens

    spec = json.loads((work / "gpt2.json").read_text())
    spec["model"]["type"] = "BPE"
    return fastokens.Tokenizer.from_json_str(json.dumps(spec))


def corpora(work: Path, ending: str = "jsonl") -> dict[str, Path]:
    return {folder.name: folder for folder in sorted((work / "web" / ending).iterdir())}


def texts(folder: Path) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        yield from (json.loads(line)["text"] for line in path.read_bytes().splitlines())


def shards(work: Path, count: int) -> Path:
    """Returns a folder with all the corpora as this many compressed files of about one size."""
    if not (folder := work / f"shards{count}").exists():
        paths = sorted((work / "web/jsonl").glob("*/*"))
        lines = [line for path in paths for line in path.read_bytes().splitlines(keepends=True)]
        lines.sort(key=len)
        folder.mkdir()
        for index in range(count):
            content = _converted(b"".join(lines[index::count]), "jsonl.zst")
            (folder / f"{index:05d}.jsonl.zst").write_bytes(content)
    return folder
