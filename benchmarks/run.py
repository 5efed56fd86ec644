"""Runs textmix and its peers in turn, prints the table and draws its chart."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import matplotlib.figure
from absl import app, flags

from benchmarks import data, rows, size_rows, web_data
from benchmarks.rows import Row

_GROUPS = {**rows.GROUPS, "real_size": size_rows.real_size}
_CORPORA = flags.DEFINE_string("corpora", None, "The folder of the corpora.")
_WEB = flags.DEFINE_string("web", None, "A folder of JSON Lines corpora.")
_WORK = flags.DEFINE_string("work", "build/benchmarks", "A folder for about 16 GB of files.")
_PEERS = flags.DEFINE_string("peers", "build/peers", "The peers' environment. Made if absent.")
_ONLY = flags.DEFINE_list("only", list(_GROUPS), "The groups of rows to run.")
_CHART = flags.DEFINE_string("chart", "build/benchmarks.svg", "Where to draw the chart.")
_PEER_SIDES = ("seqio", "grain", "huggingface", "zephon")


def _peer_python() -> Path:
    folder = Path(_PEERS.value).absolute()
    if not (python := folder / "bin/python").exists():
        install = [str(python), "-m", "pip", "install", "--quiet"]
        subprocess.run([sys.executable, "-m", "venv", str(folder)], check=True)
        subprocess.run([*install, "-r", str(Path(__file__).with_name("peers.txt"))], check=True)
        subprocess.run([*install, f"{Path(__file__).parents[1]}[huggingface]"], check=True)
    return python


@functools.cache
def _measure(side: str, *arguments: str, run: int = 0) -> Any:
    """Runs one measurement in a process of its own, once for each value of `run`.

    A side whose name ends in `@peers` runs in the peers' environment.
    """
    side, _, where = side.partition("@")
    work = Path(_WORK.value).absolute()
    python = _peer_python() if where or side in _PEER_SIDES else sys.executable
    command = [str(python), "-m", f"benchmarks.side_{side}", str(work), *arguments]
    environment = os.environ | {"TEXTMIX_HOME": str(work / "home"), "TF_CPP_MIN_LOG_LEVEL": "3"}
    root = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def _line(row: Row) -> str:
    other = f"{row.against} {row.other:.4g}" if row.against and row.unit else row.against
    ratio = f"{row.ratio:.4g}" if row.against else ""
    goal = f"{'≤' if row.at_most else '≥'} {row.target:.4g}" if row.target else ""
    verdict = ("yes" if row.met else "**no**") if row.target else ""
    cells = [row.name, f"{row.ours:.4g} {row.unit}".strip(), other, ratio, goal, verdict]
    return f"| {' | '.join(cells)} |"


def _draw(found: Sequence[Row], path: Path) -> None:
    bars: dict[tuple[str, str], float] = {}
    for row in found:
        if row.unit == rows.SPEED and " " not in row.name:
            bars |= {(row.name, "textmix"): row.ours, (row.name, row.against): row.other}
    if not bars:
        return
    figure = matplotlib.figure.Figure(figsize=(7, 0.28 * len(bars) + 0.8), layout="constrained")
    axes, colours = figure.subplots(), {"textmix": "#1f6feb", "limit": "#d0d7de"}
    labels = [f"{name}: {'the tokenizer alone' if who == 'limit' else who}" for name, who in bars]
    drawn = axes.barh(
        labels, list(bars.values()), color=[colours.get(w, "#8c959f") for _, w in bars]
    )
    axes.bar_label(drawn, fmt="%.3g", padding=3)
    axes.invert_yaxis()
    axes.margins(y=0.01)
    axes.set_xlabel("Million tokens a second")
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def _prepare() -> None:
    if not (_CORPORA.value and _WEB.value):
        raise app.UsageError("Every group but real_size needs --corpora and --web.")
    model = huggingface_hub.hf_hub_download("google-t5/t5-small", "spiece.model")
    data.prepare(Path(_CORPORA.value), Path(_WORK.value), Path(model))
    web_data.prepare(Path(_CORPORA.value), Path(_WEB.value), Path(_WORK.value))


def main(_: Sequence[str]) -> None:
    if _ONLY.value != ["real_size"]:
        _prepare()
    print("| Row | textmix | Against | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    found = []
    for group in _ONLY.value:
        for row in _GROUPS[group](_measure):
            found.append(row)
            print(_line(row), flush=True)
    _draw(found, Path(_CHART.value))


if __name__ == "__main__":
    app.run(main)
