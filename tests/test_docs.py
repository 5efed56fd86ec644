"""Runs the Python samples of each page, top to bottom, in an empty folder."""

import json
import re
import sys
import types
from pathlib import Path

import pytest

import textmix

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
ARCHITECTURE = ROOT / "docs/architecture.md"
# These need processes of their own, and their folders' tests run them.
PRETRAINING = ROOT / "docs/tutorials/pretraining.md"
RUN_ELSEWHERE = [ROOT / "docs" / n for n in ("frameworks.md", "service.md", "tutorials/chat.md")]


@pytest.fixture(autouse=True)
def no_tfds_folder_stays(request):
    yield
    if "t5." in request.node.name:
        textmix.set_tfds_data_dir_override(None)


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_samples(code, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    script = folder / "samples.py"  # AutoGraph and the fingerprints read functions' source.
    script.write_text(code)
    monkeypatch.setitem(sys.modules, "samples", module := types.ModuleType("samples"))
    exec(compile(code, script, "exec"), vars(module))
    return [name for name in vars(module) if not name.startswith("__")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if samples(p) and p not in [*RUN_ELSEWHERE, PRETRAINING, ARCHITECTURE]],
    ids=lambda p: p.name,
)
def test_the_samples_run(page, tmp_path, monkeypatch):
    assert run_samples("\n".join(samples(page)), tmp_path, monkeypatch)


def without_digests(state_text):
    return json.loads(re.sub(r'"[0-9a-f]{16}"', '"a digest"', state_text))


def test_the_architecture_shows_the_state_that_its_sample_saves(tmp_path, monkeypatch):
    run_samples("\n".join(samples(ARCHITECTURE)), tmp_path, monkeypatch)
    shown = ARCHITECTURE.read_text().partition("```json\n")[2].partition("```")[0]
    assert without_digests(shown) == without_digests(json.dumps(sys.modules["samples"].state))


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`(\w+(?:/\w+)*(?:/|\.py))`", ARCHITECTURE.read_text())
    assert {path for path in paths if not (ROOT / "textmix" / path).exists()} == {"textmix/"}


def rewritten_samples():
    """Returns the released manual's samples of each page, unless today's page has the same."""
    present = {"\n".join(samples(page)) for page in PAGES}
    released = sorted(ROOT.glob("tests/fixtures/released/*/manual/*.txt"))
    return [path for path in released if path.read_text() not in present]


@pytest.mark.slow
@pytest.mark.parametrize("path", rewritten_samples(), ids=lambda p: f"{p.parts[-3]}-{p.name}")
def test_the_samples_of_the_released_manual_still_run(path, python, tmp_path, monkeypatch):
    if "pretraining" in path.name:
        (tmp_path / "pretraining.py").write_text(path.read_text())
        assert "Validation loss" in python("pretraining.py").stdout
    else:
        assert run_samples(path.read_text(), tmp_path, monkeypatch)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
