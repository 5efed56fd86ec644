"""Holds this code to the names and the caches of the released commits.

A failure here is a break for users: mend the code, and leave the fixtures as they are.
"""

import importlib
import json
import shutil

import pytest

import textmix
from tests.released import cases, surface
from tests.released.data import FOLDERS

# These steps and sources now give other examples.
REVISED = ("step_chat", "step_chat_roles", "source_fewshot")


def expected(version, kind, name):
    return json.loads((FOLDERS[version] / "expected" / kind / f"{name}.json").read_bytes())


def assert_holds(found, wanted):
    """Compares statistics, to which later code may add keys."""
    for key, value in wanted.items():
        if isinstance(value, dict):
            assert_holds(found[key], value)
        else:
            assert found[key] == pytest.approx(value), key


def skip_without_extras(name):
    if "array_record" in name:
        pytest.importorskip("array_record")
    if "huggingface" in name:
        pytest.importorskip("datasets" if name.startswith("source") else "tokenizers")


@pytest.fixture(scope="module", params=[1, 2])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def copied_caches(tmp_path_factory, version):
    copy = tmp_path_factory.mktemp("released") / "caches"
    return shutil.copytree(FOLDERS[version] / "caches", copy)


@pytest.fixture
def caches(clean_slate, copied_caches):
    textmix.set_global_cache_dirs([str(copied_caches)])
    return copied_caches


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in cases.CACHES if name not in REVISED])
def test_a_released_cache_is_fresh_and_gives_its_examples(name, version, caches):
    skip_without_extras(name)
    task, wanted = cases.CACHES[name](), expected(version, "caches", name)
    assert cases.cached_examples(task) == wanted["examples"]
    assert_holds(task.get_cached_stats(), wanted["stats"])
    textmix.cache_task(task, str(caches), base_seed=7)
    manifest = f"{name}/manifest.json"
    assert (caches / manifest).read_bytes() == (FOLDERS[version] / "caches" / manifest).read_bytes()


@pytest.mark.parametrize("name", REVISED)
def test_a_released_cache_of_a_revised_task_is_stale_and_still_opens(name, version, caches):
    task = cases.CACHES[name]()
    with pytest.raises(textmix.TextmixError, match="stale"):
        cases.cached_examples(task)

    textmix.set_global_cache_dirs([str(caches)], allow_stale=True)
    assert cases.cached_examples(task) == expected(version, "caches", name)["examples"]


@pytest.mark.slow
def test_caching_again_renews_a_released_few_shot_cache(version, tmp_path):
    copy = tmp_path / "caches"
    shutil.copytree(FOLDERS[version] / "caches/source_fewshot", copy / "source_fewshot")
    task = cases.CACHES["source_fewshot"]()
    textmix.set_global_cache_dirs([str(copy)])
    with pytest.raises(textmix.TextmixError, match=r"stale: .* among its own shots"):
        cases.cached_examples(task)

    textmix.cache_task(task, str(copy))
    renewed = cases.cached_examples(task)
    textmix.cache_task(task, str(tmp_path / "new"), base_seed=7)
    textmix.set_global_cache_dirs([str(tmp_path / "new")])
    assert renewed == cases.cached_examples(task)
    assert renewed != expected(version, "caches", "source_fewshot")["examples"]


@pytest.mark.parametrize(
    ("size", "features", "before"),
    [
        ("medium", cases.ONE, cases.TOKENS),
        ("small", {"targets": textmix.Feature(textmix.ByteVocabulary())}, cases.TOKENS),
        ("small", cases.ONE, [cases.TARGETS, textmix.preprocessors.tokenize_and_append_eos]),
    ],
    ids=["source", "vocabulary", "step"],
)
def test_a_released_cache_of_a_changed_task_is_stale(size, features, before, caches):
    task = cases.task("source_text", cases.SOURCES["text"](cases.DATA / size), features, before)
    with pytest.raises(textmix.TextmixError, match="stale"):
        cases.cached_examples(task)


@pytest.mark.parametrize("version", FOLDERS)
@pytest.mark.parametrize("module", surface.MODULES)
def test_every_released_name_takes_its_released_arguments(module, version):
    imported, broken = importlib.import_module(module), {}
    released = FOLDERS[version] / "expected/api" / f"{module}.json"
    for name, old in json.loads(released.read_bytes()).items():
        value = imported
        try:
            for part in name.split("."):
                value = getattr(value, part)
        except AttributeError:
            broken[name] = "is gone"
            continue
        if old is not None:
            new = surface.parameters(value)
            if not surface.accepts_the_same_calls(old, new):
                broken[name] = f"took {old} and takes {new}"
    assert not broken
