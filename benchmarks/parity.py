"""Gives the same random examples to textmix and to SeqIO, and prints each difference.

    python -m benchmarks.parity --peer_python=PATH

PATH is the Python of an environment that has SeqIO. Each library runs in a process of its own.

Two known differences are allowed for. SeqIO writes BOS into the padding of a packed row. It also
ends a row early after every N examples, where N is the longest length, so textmix packs each such
group on its own.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_CASES = Path(__file__).with_name("parity_cases.py")


def first_difference(ours: Any, theirs: Any, path: str = "") -> str | None:
    """Returns where two results first differ, and how."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        pairs = [
            (key, (ours.get(key), theirs.get(key))) for key in sorted(ours.keys() | theirs.keys())
        ]
    elif isinstance(ours, list) and isinstance(theirs, list):
        pairs = list(enumerate(itertools.zip_longest(ours, theirs)))
    elif ours == theirs:
        return None
    else:
        return f"at {path or 'the top'}\n  textmix: {ours!s:.400}\n  SeqIO:   {theirs!s:.400}"
    found = (first_difference(*pair, f"{path}[{key!r}]") for key, pair in pairs)
    return next(filter(None, found), None)


def _results(python: str, module: str, seed: int, count: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "results.json")
        # -P keeps this folder's modules from hiding the libraries' own.
        command = [python, "-P", _CASES, module, str(seed), str(count), output]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{python} could not run the cases with {module}:\n{done.stderr[-2000:]}")
        return json.loads(output.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", required=True, help="A Python that can import seqio.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--examples", type=int, default=100, help="For each case.")
    given = parser.parse_args()
    theirs = _results(given.peer_python, "seqio", given.seed, given.examples)
    ours = _results(sys.executable, "textmix.seqio", given.seed, given.examples)
    found = {name: first_difference(ours.get(name), theirs.get(name)) for name in ours | theirs}
    different = {name: difference for name, difference in found.items() if difference}
    for name, difference in different.items():
        print(f"{name}: {difference}")
    print(f"{len(found)} cases of {given.examples} examples: {len(different)} differ.")
    return bool(different)


if __name__ == "__main__":
    sys.exit(main())
