"""Writes the fixtures of format 3 that are missing. It never replaces one.

Run it from the root of this checkout, on the code of 4ed2a39, and then again in the environment of
`make test-torch`:

    git clone . ../released && git -C ../released checkout 4ed2a39 && rm -r ../released/tests
    PYTHONPATH=../released:. .venv/bin/python -P -m tests.released.format3.generate

`digests.json` has four sections. `new` is what a run gives from step 0, and `restored` what it
gives from its stored state. `migrated` is like `new`, for a run that starts from a state of format
1 or 2. `caches` is what each stored cache holds.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import textmix
from tests.released import surface
from tests.released.format3 import data, playing, runs, tasks

RELEASE = Path(textmix.__file__).parents[1]
RUN_ELSEWHERE = ("frameworks", "service", "tutorials-chat", "tutorials-pretraining")


def check_release():
    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=RELEASE, text=True)

    if git("rev-parse", "HEAD")[:7] != "4ed2a39" or git("status", "--porcelain", "textmix"):
        raise SystemExit(f"{textmix.__file__} is not that of the released commit.\n{__doc__}")


def lines_of(mapping):
    """Returns a dict as JSON, with a line for each key."""
    compact = {"separators": (",", ":")}
    rows = [f"{json.dumps(key)}:{json.dumps(part, **compact)}" for key, part in mapping.items()]
    return "{\n" + ",\n".join(rows) + "\n}"


def write_digests(digests):
    sections = [
        f'"{name}":{lines_of(dict(sorted(part.items())))}' for name, part in digests.items()
    ]
    playing.DIGESTS.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def write_new(path, content):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def write_manual():
    for page in [RELEASE / "README.md", RELEASE / "CHANGELOG.md", *RELEASE.glob("docs/**/*.md")]:
        name = page.stem if page.parent.name != "tutorials" else f"tutorials-{page.stem}"
        samples = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        if samples and name not in RUN_ELSEWHERE:
            write_new(data.FOLDER / "manual" / f"{name}.txt", "\n".join(samples).encode())

    tutorial = (RELEASE / "docs/tutorials/pretraining.md").read_text()
    with_commands = re.findall(r"^```\w+\n.*?^```\n", tutorial, re.MULTILINE | re.DOTALL)
    write_new(data.FOLDER / "pretraining_tutorial.txt", "\n".join(with_commands).encode())


def write_surface():
    for module in surface.MODULES:
        exports = surface.exports(importlib.import_module(module))
        write_new(
            data.FOLDER / "expected/api" / f"{module}.json", f"{lines_of(exports)}\n".encode()
        )


def write_parquet():
    for name, count, width, group in [
        ("one_group", 200, 10_000, 200),
        ("small_groups", 60, 9000, 3),
    ]:
        for number in range(3):
            rows = data.rows_of(number, count, width)
            table = pa.table({"text": rows, "unused": ["y" * width] * count})
            options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
            out = pa.BufferOutputStream()
            pq.write_table(table, out, row_group_size=group, **options)
            write_new(
                data.FOLDER / "data" / f"{name}-{number}.parquet", out.getvalue().to_pybytes()
            )


def pack(folder, kind, name):
    def anonymous(member):
        member.uid = member.gid = member.mtime = 0
        member.uname = member.gname = ""
        return None if member.name.endswith(".lock") else member

    (data.FOLDER / kind).mkdir(parents=True, exist_ok=True)
    with tarfile.open(data.FOLDER / kind / f"{name}.tar.xz", "w:xz") as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=anonymous)


def write_cache(name, store):
    folder = Path(tempfile.mkdtemp(dir=store.root))
    stem, _, version = name.rpartition("_")
    if stem.endswith("growing") and int(version) > 1:
        data.unpack("caches", f"{stem}_{int(version) - 1}", folder)
    task = playing.made(tasks.CACHES[name], store)
    shards = 3 if name in ("sharded", "4500_rows") else None
    textmix.cache_task(task, str(folder), min_shards=shards, base_seed=7)
    textmix.set_global_cache_dirs([str(folder)])
    content = {**playing.cached_examples(task), "stats": task.get_cached_stats()}
    pack(folder, "caches", name)
    shutil.rmtree(folder)
    return {"caches": content}


def write_run(name, store):
    run = runs.RUNS[name]
    saves = Path(tempfile.mkdtemp(dir=store.root))
    start = playing.from_the_start(run, store, saves)
    restored = playing.from_its_save(run, store, saves)
    shutil.copytree(saves, data.FOLDER / "states" / name)
    return {"migrated" if run.origin else "new": start, "restored": restored}


def write_dataset(name, store):
    dataset = runs.DATASETS[name]
    outcomes = {"new": playing.taken(dataset.iterator(store), dataset.step + dataset.count)}
    if dataset.is_checkpointed:
        folder = Path(tempfile.mkdtemp(dir=store.root))
        iterator = dataset.iterator(store)
        playing.taken(iterator, dataset.step)
        tf.train.Checkpoint(data=iterator).write(str(folder / "iterator"))
        outcomes["restored"] = playing.taken(iterator, dataset.count)
        pack(folder, "checkpoints", name)
    return outcomes


def write_torch_run(name, store):
    from tests.released.format3 import torch_runs

    new, states = torch_runs.from_the_start(name, store)
    restored = torch_runs.from_its_states(name, store, states)
    write_new(data.FOLDER / "torch" / f"{name}.json", json.dumps(states).encode())
    return {"new": new, "restored": restored}


def main():
    check_release()
    write_manual()
    write_parquet()
    digests = {"new": {}, "restored": {}, "migrated": {}, "caches": {}}
    if playing.DIGESTS.exists():
        digests = json.loads(playing.DIGESTS.read_bytes())

    if importlib.util.find_spec("torch"):
        from tests.released.format3 import torch_runs

        work = [(torch_runs.RUNS, write_torch_run, "new")]
    else:
        write_surface()
        work = [
            (tasks.CACHES, write_cache, "caches"),
            (runs.RUNS, write_run, "restored"),
            (runs.DATASETS, write_dataset, "new"),
        ]

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TEXTMIX_HOME"] = str(Path(scratch, "home"))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = data.Store(Path(scratch))
        for names, write, section in work:
            for name in [name for name in names if name not in digests[section]]:
                for written, outcome in write(name, store).items():
                    digests[written][name] = outcome
                write_digests(digests)


if __name__ == "__main__":
    main()
