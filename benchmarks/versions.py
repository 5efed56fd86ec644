"""What it costs to have taken in 20 versions of a cache, and not one.

    python -m benchmarks.versions WEB

`WEB` is the folder of the workload `web`. It needs about 1.5 GB in the temporary folder.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import huggingface_hub

import textmix
from benchmarks import side_web

_VERSIONS = 20
_DOCUMENT_CHARACTERS = 3000  # About 1,000 tokens.
_BATCHES = 80
_RUNS = 15


def _documents(web: Path) -> list[str]:
    lines = []
    for path in sorted(web.glob("*/*.jsonl")):
        text = "\n".join(json.loads(line)["text"] for line in path.read_bytes().splitlines())
        for start in range(0, len(text), _DOCUMENT_CHARACTERS):
            lines.append(json.dumps({"text": text[start : start + _DOCUMENT_CHARACTERS]}) + "\n")
    return lines


def _restored(task: textmix.Task, state: Any, allow_changes: bool = False) -> textmix.Loader:
    loader = side_web.loader(task, use_cached=True)
    if state:
        loader.set_state(state, allow_changes=allow_changes)
    return loader


def _after(task: textmix.Task, state: Any, batches: int) -> Any:
    """Takes in the newest version, and returns the state some batches later."""
    with _restored(task, state, allow_changes=True) as loader:
        for _ in range(batches):
            next(loader)
        return loader.get_state()


def _states(work: Path, web: Path) -> tuple[textmix.Task, dict[int, Any]]:
    """Returns two runs at one step of one corpus, by the number of versions that each took in.

    Half of the documents are in the first version. Each later one adds a file.
    """
    documents = _documents(web)
    (work / "gpt2.json").symlink_to(
        huggingface_hub.hf_hub_download("openai-community/gpt2", "tokenizer.json")
    )
    (work / "data").mkdir()
    task = side_web.task(work, "growing", work / "data/*")
    textmix.set_global_cache_dirs([work / "cache"])

    (work / "data/00.jsonl").write_text("".join(documents[::2]))
    textmix.cache_task(task, work / "cache")
    waiting = _after(task, None, 2 * _VERSIONS)
    following = _after(task, None, 2)
    for version in range(_VERSIONS):
        added = documents[1::2][version::_VERSIONS]
        (work / f"data/{version + 1:02d}.jsonl").write_text("".join(added))
        textmix.cache_task(task, work / "cache")
        following = _after(task, following, 2)
    return task, {1: _after(task, waiting, 2), _VERSIONS: following}


def _timed(task: textmix.Task, state: Any) -> tuple[float, float]:
    start = time.perf_counter()
    cpu_start = time.process_time()
    with _restored(task, state) as loader:
        for _ in range(_BATCHES):
            next(loader)
    return time.perf_counter() - start, time.process_time() - cpu_start


def main(web: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        task, states = _states(Path(folder), web)
        runs = [{count: _timed(task, states[count]) for count in states} for _ in range(_RUNS)]
    for index, clock in enumerate(("time", "CPU time")):
        one, many = (statistics.median(run[count][index] for run in runs) for count in states)
        print(f"{clock}: {many:.3f} s after {_VERSIONS} versions, {one:.3f} s after one: ", end="")
        print(f"{many / one:.2f}x")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
