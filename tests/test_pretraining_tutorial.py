"""Follows the tutorial as a reader would: saves its files, runs its commands, compares output."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs/tutorials/pretraining.md"
RELEASED = Path(__file__).parent / "fixtures/released/format3/pretraining_tutorial.txt"
PYTHON = shlex.quote(sys.executable)
PRELUDE = f'python() {{ {PYTHON} "$@"; }}\ntextmix() {{ {PYTHON} -m textmix "$@"; }}\n'


def run(commands, folder):
    arguments = ["bash", "-ec", PRELUDE + commands]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.replace(str(folder), "...")


@pytest.mark.slow
@pytest.mark.parametrize("page", [PAGE, RELEASED], ids=["present", "released"])
def test_the_tutorial_prints_what_it_shows(tmp_path, page):
    outputs = []
    for kind, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        if kind == "python":
            (tmp_path / text.split()[1]).write_text(text)
        elif kind == "sh":
            outputs.append(run(text, tmp_path))
        else:
            for shown in text.split("...\n"):
                assert shown in outputs[-1]

    fed = re.findall(r"(\d+) leaked pages", "".join(outputs))
    steps = re.findall(r"^  step (\d+)", outputs[-1], re.M)
    assert len(steps) == sum(map(int, fed)) > 0
    assert max(map(int, steps)) < 40
