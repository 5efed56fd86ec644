"""Machine code is kept, but never outlives the code and the constants that it was made of."""

import importlib
import re
from pathlib import Path

import pytest
from numba.extending import is_jitted

import textmix
from textmix.core import compiled

FILES = {
    "__init__.py": "",
    "constants.py": "import numpy as np\nOFFSET = 1\nTABLE = np.arange(2000)\n",
    "callee.py": """
from textmix.core.compiled import compiled_part
from loops import constants
from loops.constants import TABLE

@compiled_part
def inner(number):
    return 10 * number + constants.OFFSET + TABLE[1000]
""",
    "caller.py": """
from textmix.core.compiled import compiled
from loops import callee

@compiled
def outer(number):
    return callee.inner(number)
""",
}
CALL = "from loops.caller import outer; print(outer(2), sum(outer.stats.cache_hits.values()))"
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)); "


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    (tmp_path / "loops").mkdir()
    for name, text in FILES.items():
        (tmp_path / "loops" / name).write_text(text)
    return tmp_path / "loops"


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
def test_an_upgrade_of_a_callee_or_a_constant_in_another_file_is_compiled_again(package, python):
    def result_and_cache_hits():
        return python("-B", "-c", CALL).stdout.strip()

    assert result_and_cache_hits() == "1021 0"
    assert result_and_cache_hits() == "1021 1"
    edit(package / "callee.py", "10 *", "20 *")
    assert result_and_cache_hits() == "1041 0"
    edit(package / "constants.py", "OFFSET = 1", "OFFSET = 2")
    assert result_and_cache_hits() == "1042 0"
    edit(package / "constants.py", "(2000)", "(2000)\nTABLE[1000] = 0")
    assert result_and_cache_hits() == "42 0"


@pytest.mark.slow
def test_a_full_disk_costs_only_time_and_brings_no_old_code_back(package, python):
    assert python("-B", "-c", CALL).stdout == "1021 0\n"
    edit(package / "caller.py", "inner(number)", "inner(number + 1)")
    assert python("-B", "-c", FULL_DISK + CALL).stdout == "1031 0\n"
    assert python("-B", "-c", CALL).stdout == "1031 0\n"


def compiled_functions():
    root = Path(textmix.__file__).parent
    for path in sorted(root.rglob("*.py")):
        if "textmix.core.compiled import" in path.read_text():
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            yield from filter(is_jitted, vars(importlib.import_module(name)).values())


def test_nothing_that_compiled_code_refers_to_is_known_only_by_its_address():
    functions = list(compiled_functions())
    assert len(functions) > 50
    for function in functions:
        description = repr(compiled._References(function.py_func).description)
        assert not re.search(r" at 0x|\.\.\.\]", description), function
