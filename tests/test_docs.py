"""Runs the Python samples of each page, top to bottom, in an empty folder."""

import re
import sys
import types
from pathlib import Path

import pytest

import textmix

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These need processes of their own, and their folders' tests run them.
PRETRAINING = ROOT / "docs/tutorials/pretraining.md"
RUN_ELSEWHERE = [ROOT / "docs" / n for n in ("frameworks.md", "service.md", "tutorials/chat.md")]


@pytest.fixture(autouse=True)
def no_tfds_folder_stays(request):
    yield
    if "t5.md" in request.node.name:
        textmix.set_tfds_data_dir_override(None)


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if samples(p) and p not in [*RUN_ELSEWHERE, PRETRAINING]],
    ids=lambda p: p.name,
)
def test_the_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    script = tmp_path / "samples.py"  # AutoGraph and the fingerprints read functions' source.
    script.write_text("\n".join(samples(page)))
    monkeypatch.setitem(sys.modules, "samples", module := types.ModuleType("samples"))
    exec(compile(script.read_text(), script, "exec"), vars(module))
    assert any(not name.startswith("__") for name in vars(module))


def test_the_pretraining_tutorial_runs_as_a_script(python, tmp_path):
    (tmp_path / "pretraining.py").write_text("\n".join(samples(PRETRAINING)))
    assert "Validation loss" in python("pretraining.py").stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
