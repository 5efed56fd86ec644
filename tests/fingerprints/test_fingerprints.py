import importlib
import re
import sys

import pytest

from textmix.fingerprints import digest, using_rules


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


@pytest.mark.parametrize(
    "main",
    [
        "R = {'a': @}\ndef step(x):\n    out = {}\n    out[R['a']] = x\n    return out",
        "R = [@]\ndef step(x):\n    x[R[0]][0] += 1\n    return x",
        "V = @\ndef step(x):\n    global V\n    return V",
        "V = @\ndef step(x):\n    return 'V.update(' + str(V)",
        "C = dict(calls=0, n=@)\ndef step(x):\n    C['calls'] += 1\n    return C['n']",
        "D = {'a': @}\nIDS = dict(D)\ndef step(x):\n    return IDS.setdefault(x, len(IDS))",
        "T = {}\nfor k in 'ab':\n    T[k] = @\ndef step(x):\n    return T.setdefault(x, 0)",
        "def make(c):\n    def step(x):\n        c['calls'] += 1\n        return c['n']\n"
        "    return step\nstep = make(dict(calls=0, n=@))",
        "D = {k: 0 for k in ['ab', 'ba'][@ - 1]}\ndef step(x): return ' '.join(D)",
        "import collections\nD = collections.defaultdict(lambda: @)\ndef step(x): return D[x]",
        "import collections\nV = collections.deque([@])\ndef step(x): return V[0]",
        "import operator\nV = operator.itemgetter(@)\ndef step(x): return V(x)",
        "import textwrap\nV = textwrap.TextWrapper(@)\ndef step(x): return V.fill(x)",
        "import datetime\nV = datetime.timedelta(@)\ndef step(x): return x + V",
        "import pyarrow\nV = pyarrow.array([@])\ndef step(x): return x in V",
        "import numpy\nV = [numpy.add, numpy.multiply][@ - 1]\ndef step(x): return V(x, x)",
        "V = {@: 0}.keys()\ndef step(x): return x in V",
        "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass C:\n    n: int\n"
        "V = C(@)\ndef step(x): return V.n",
        "class C:\n    def __getitem__(self, x): return @\nV = C()\ndef step(x): return V[x]",
        "class C(dict):\n    def __missing__(self, x): return @\nV = C()\ndef step(x): return V[x]",
        "import functools\nclass C:\n    @functools.cached_property\n    def n(self): return @\n"
        "def step(x): return C().n",
        "def f(x): return x\nf.n = @\ndef step(x): return f.n",
        "import functools\nclass Times:\n    def __init__(self, f, n):\n        self.n = n\n"
        "        functools.update_wrapper(self, f)\nstep = Times(lambda x: x, @)",
        "def f0(): return @\n"
        + "".join(f"def f{n + 1}(): return f{n}()\n" for n in range(20))
        + "step = f20",
    ],
)
def test_whatever_may_change_a_steps_result_counts(digest_of, main):
    found = [digest_of(re.sub(r"@(?![a-z])", value, main)) for value in "112"]
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(
    "main",
    [
        "M = {}\ndef step(x):\n    if x not in M:\n        M[x] = x\n    return M[x]",
        "M = {'a': 0}\ndef step(x): return M.setdefault(x, len(M))",
        "C = {'calls': 0, 'n': 1}\ndef step(x):\n    C['calls'] += 1\n    return C['n']",
        "N = 0\ndef step(x):\n    global N\n    N += 1\n    return N",
        "T = None\ndef step(x):\n    global T\n    T = T or [x]\n    return T",
        "def step(x):\n    step.calls += 1\nstep.calls = 0",
        "import random\nR = random.Random()\ndef step(x): return R.random()",
    ],
)
def test_running_a_step_does_not_change_its_digest(digest_of, main):
    before = digest_of(main)
    (step := sys.modules["mine.main"].step)("b")
    assert digest(step) == before


def test_ordinary_code_has_one_digest_by_all_rules(digest_of):
    main = "import re\nP = re.compile('a')\nD = dict(a=1, b=2)\nM = {}\n"
    main += "def step(x, n=3):\n    M[x] = P.sub('', x) * D[x]\n    return M[x]"
    with using_rules(1):
        released = digest_of(main)
    assert digest_of(main) == released
