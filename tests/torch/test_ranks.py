"""Real ranks, on gloo. Each launch does the work of several tests."""

import json

import pytest

import textmix
from tests import lines, ranks
from tests.test_docs import ROOT
from tests.torch import trainers
from tests.torch.on_ranks import LOSSES, launched

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with textmix.testing.temporary_registry(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEXTMIX_HOME", str(folder / "home"))
        lines.write(folder)
        yield folder


@pytest.fixture(autouse=True)
def tasks(folder):
    lines.register(folder)


@pytest.fixture(scope="module")
def two(folder):
    return launched(folder, "two", 2)


@pytest.fixture(scope="module")
def three(folder, two):
    """These load what the two have saved."""
    return launched(folder, "three", 3)


@pytest.mark.parametrize("kind", ["streamed", "cached", "grouped"])
def test_a_distributed_checkpoint_gives_each_rank_its_next_batches(two, kind):
    whole = lines.loader(use_cached=True) if kind == "cached" else lines.loader(lanes=2)
    expected = lines.rows(whole, 7)[3:]
    for key in ("unbroken", "restored"):
        assert lines.joined([rank[kind][key] for rank in two]) == expected


@pytest.mark.parametrize("kind", ["cached", "grouped"])
def test_with_a_cache_or_a_group_it_loads_on_three_ranks(two, three, kind):
    expected = lines.joined([rank[kind]["unbroken"] for rank in two])
    assert lines.joined([rank[kind] for rank in three]) == expected


def test_without_either_it_is_refused_on_three_ranks(three):
    for rank in three:
        assert "Missing key in checkpoint state_dict: data.shard_0_of_3" in rank["streamed"]


def test_every_rank_hears_of_a_mistake(two):
    for rank in two:
        errors = rank["mistakes"]
        assert "out of accelerator.prepare" in errors["prepare"]
        assert "shard_info=textmix.torch.shard_info(group)" in errors["shard"]
        assert "seed was 0 and is now 1" in errors["seed"]
        assert "The ranks' loaders disagree" in errors["restore"]
        assert "different steps: [0, 1]" in errors["step"]


@pytest.mark.parametrize("kind", ["cached", "streamed"])
def test_a_trainer_goes_from_two_ranks_to_one_with_the_losses_of_an_unbroken_run(
    two, folder, tmp_path, kind
):
    options = {"use_cached": kind == "cached", "task_ids": True}
    lanes = None if kind == "cached" else 2
    unbroken = trainers.make(tmp_path / "unbroken", data=trainers.dataset(**options, lanes=lanes))
    unbroken.train()
    resumed = trainers.make(tmp_path / "resumed", data=trainers.dataset(**options))
    resumed.train(resume_from_checkpoint=str(folder / f"trainer-{kind}/checkpoint-3"))

    for key in LOSSES:
        expected = trainers.logged(unbroken, key)
        assert len(expected) == (3 if key.startswith("eval") else 6)
        assert two[0][kind][key] == pytest.approx(expected, rel=1e-5)
        assert trainers.logged(resumed, key) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "deepseek"])
def test_a_fully_sharded_model_has_the_losses_of_one_process(two, tmp_path, family):
    """DeepSeek's flat rows differ in length from rank to rank."""
    alone = trainers.make(tmp_path, getattr(trainers, family)(), trainers.dataset(task_ids=True))
    alone.train()
    for key in LOSSES:
        expected = trainers.logged(alone, key)
        assert two[0][f"sharded {family}"][key] == pytest.approx(expected, rel=1e-5)


def test_both_ranks_of_a_model_parallel_pair_get_the_same_rows(folder):
    four = launched(folder, "four", 4)
    expected = lines.rows(lines.loader(lanes=2), 4)
    for first_axis, data_parallel_groups in [("dp", [(0, 2), (1, 3)]), ("tp", [(0, 1), (2, 3)])]:
        for group in data_parallel_groups:
            assert lines.joined([four[rank][first_axis] for rank in group]) == expected
    assert "The mesh has 2 dimensions" in four[0]["whole mesh"]


def test_pretraining_killed_on_four_ranks_goes_on_with_three_as_if_unbroken(folder):
    (folder / "my_tasks.py").write_text("from tests import lines\nlines.register()")
    command = [
        ROOT / "examples/pretrain.py",
        "--module_import=my_tasks.py",
        "--mixture_or_task=lines",
        "--sequence_length=targets=32",
        "--heads=1",
        "--save_every=4",
        "--init_method={rendezvous}",
    ]

    def reports(printed):
        entries = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
        return {entry["step"]: entry for entry in entries}

    with ranks.started(4, folder, *command, "--workdir=killed") as (processes, logs):
        ranks.wait_until(lambda: '"step": 6,' in (logs / "0.out").read_text(), processes, logs)
    before = reports((logs / "0.out").read_text())
    (folder / "killed/checkpoints/000999999").mkdir()  # As a kill during a save leaves it.

    steps = f"--steps={max(before) + 6}"
    after = reports(ranks.run(3, folder, *command, "--workdir=killed", steps)[0])
    unbroken = reports(ranks.run(1, folder, *command, "--workdir=unbroken", steps)[0])
    assert 5 <= min(after) <= max(before) + 1
    assert (before | after).keys() == unbroken.keys()
    for step, report in (before | after).items():
        assert report == pytest.approx(unbroken[step], rel=1e-5)
    assert unbroken[max(unbroken)]["loss"] < unbroken[1]["loss"] - 1

    # Weighed by their labels, the tasks' losses make up the step's.
    first_batch = lines.texts(lines.rows(lines.loader(use_cached=True, batch_size=24), 1))
    weighed = [unbroken[1][f"loss/{line.split()[0]}"] * len(line) for line in first_batch]
    mean = sum(weighed) / sum(map(len, first_batch))
    assert mean == pytest.approx(unbroken[1]["loss"], rel=1e-5)
