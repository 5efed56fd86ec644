"""`inspect` shows the shares and epochs that each recipe of docs/subsets.md intends."""

import pytest

from tests.test_docs import ROOT, run_samples, samples
from textmix.inspection.report import inspect

PAGE = ROOT / "docs/subsets.md"


def tasks_of(name, steps, use_cached=True):
    options = {"sequence_length": {"targets": 512}, "batch_size": 8, "sample_size": 256}
    report = inspect(name, steps=steps, use_cached=use_cached, **options)
    return {task["name"]: task for task in report["tasks"]}, report["run"]


@pytest.mark.slow
def test_each_recipe_gives_its_shares_and_epochs(tmp_path, monkeypatch):
    assert max(len(sample.splitlines()) for sample in samples(PAGE)) < 25
    run_samples("\n".join(samples(PAGE)), tmp_path, monkeypatch)

    tasks, _ = tasks_of("buckets", 10_000)
    assert {int(name.partition("_")[2]) for name in tasks} == set(range(8, 20))
    for topic, share in [("art", 0.2), ("code", 0.5), ("law", 0.3)]:
        own = [task for name, task in tasks.items() if name.startswith(topic)]
        assert sum(task["token_share"] for task in own) == pytest.approx(share, rel=0.01)
        best = tasks[f"{topic}_19"]
        assert best["examples"] == 7 * tasks[f"{topic}_18"]["examples"] == 7000
        assert [task["epochs"] for task in own] == pytest.approx([best["epochs"]] * 12, rel=0.2)

    tasks, run = tasks_of("long_last", 1000)
    assert run["stage_ends"] == [900, 1000]
    assert tasks["web"]["stage_tokens"][1] == tasks["long"]["stage_tokens"][0] == 0
    assert tasks["long"]["examples"] == 31

    full, _ = tasks_of("full", 5000)
    proxy, _ = tasks_of("proxy", 50)
    for name, task in full.items():
        small = proxy[f"{name}_proxy"]
        assert small["token_share"] == pytest.approx(task["token_share"], rel=0.02)
        assert small["epochs"] == pytest.approx(task["epochs"], rel=0.25)

    tasks, run = tasks_of("tuning", 1000, use_cached=False)
    assert run["steps"] < 1000
    examples = {name: task["examples"] for name, task in tasks.items()}
    assert examples == {
        "chat_part": pytest.approx(100, abs=20),
        "math_part": 1000,
        "safety_part": 2000,
    }
    assert [task["epochs"] for task in tasks.values()] == pytest.approx([1, 1, 1], rel=0.01)
