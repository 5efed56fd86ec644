import importlib
import sys

import pytest

from textmix.fingerprints import digest


@pytest.fixture
def digest_of(tmp_path, monkeypatch):
    """Returns a function that writes a user's package anew, and gives the digest of its `step`."""
    folders = iter(range(99))

    def write(main, helper="def f(x): return x"):
        package = tmp_path / str(next(folders)) / "mine"
        package.mkdir(parents=True)
        for name, text in [("__init__", ""), ("main", main), ("helper", helper)]:
            (package / f"{name}.py").write_text(text + "\n")
            sys.modules.pop(f"mine.{name}".removesuffix(".__init__"), None)
        monkeypatch.syspath_prepend(package.parent)
        return digest(importlib.import_module("mine.main").step)

    return write


@pytest.mark.parametrize(
    ("setup", "old", "new"),
    [
        ("V = {}", "1", "2"),
        ("import re; V = re.compile('a', {})", "0", "re.I"),
        ("import types; V = types.SimpleNamespace(a={})", "1", "2"),
        ("import string; V = string.Template({})", "'a'", "'b'"),
        ("V = {}.format", "'a'", "'b'"),
        ("V = dict({})", "a=1, b=2", "b=2, a=1"),
        (
            "V = flags.FlagValues(); flags.DEFINE_integer('a', {}, '', flag_values=V)",
            "1",
            "2",
        ),
        (
            "V = flags.DEFINE_integer('a', {}, '', flag_values=flags.FlagValues())",
            "1",
            "2",
        ),
    ],
)
def test_a_value_that_a_step_uses_counts(digest_of, setup, old, new):
    step = "\ndef step(x):\n    return [V.a for _ in x]"
    found = [
        digest_of("from absl import flags\n" + setup.format(value) + step)
        for value in (old, old, new)
    ]
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(
    "main",
    [
        "import mine.helper\ndef step(x): return mine.helper.f(x)",
        "from mine.helper import f\nstep = lambda x: f(x)",
        "def step(x):\n    from . import helper\n    return helper.f(x)",
        "def step(x):\n    from mine.helper import f\n    return f(x)",
    ],
)
def test_a_helper_counts_however_it_is_imported(digest_of, main):
    assert digest_of(main) == digest_of(main) != digest_of(main, "def f(x): return x + 1")


def test_comments_layout_and_memos_do_not_count(digest_of):
    before = digest_of("MEMO = {}\ndef step(x):\n    MEMO[x] = x+1")
    assert before == digest_of(
        'MEMO = {1: 2}\n\ndef step(x):\n    "Doc."\n    MEMO[x] = (x + 1)  # Hm.'
    )
