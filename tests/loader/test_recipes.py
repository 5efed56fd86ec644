"""Runs the scripts of docs/frameworks.md, each in a new process and followed by checks."""

import re
import textwrap
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "frameworks.md"
TASKS, *_, JAX, DISTRIBUTE = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.fixture
def output(python, tmp_path):
    """Returns a function that runs a recipe and then its checks, and gives the last line."""

    def run(recipe, checks):
        (tmp_path / "my_tasks.py").write_text(TASKS)
        (tmp_path / "recipe.py").write_text(recipe + textwrap.dedent(checks))
        return python("recipe.py").stdout.splitlines()[-1]

    return run


@pytest.mark.slow
def test_replicas_take_turns_and_input_pipelines_share_an_epoch(output):
    checks = """
        def rows(batch):
            return batch["decoder_target_tokens"].numpy().tolist()

        alone = list(dataset_fn(tf.distribute.InputContext(1, 0, 2)).take(12))
        tokens = [int(tf.reduce_sum(batch["decoder_loss_weights"])) for batch in alone]
        assert counts == [sum(tokens[at : at + 2]) for at in range(0, 10, 2)]
        replicas = strategy.experimental_local_results(next(batches))
        assert list(map(rows, replicas)) == list(map(rows, alone[10:]))

        def lines(index):
            one_epoch = {"shard_info": textmix.ShardInfo(index, 2), "shuffle": True, "seed": index}
            found = textmix.get_dataset("lines", **OPTIONS, batch_size=4, **one_epoch)
            flat = [token for batch in found for row in rows(batch) for token in row if token]
            return set(bytes(token - 3 if token > 1 else 10 for token in flat).splitlines())

        first, second = lines(0), lines(1)
        print(len(first), len(second), len(first | second), len(rows(replicas[0])))
    """
    assert output(DISTRIBUTE, checks) == "250 250 500 4"


@pytest.mark.slow
def test_a_jax_run_continues_from_its_orbax_checkpoint(output):
    checks = """
        import numpy as np

        with textmix.Loader("lines", **OPTIONS, batch_size=8) as loader:
            unbroken = [next(loader) for _ in range(18)]
            loader.seek(13)
            loader.save("run/data")  # As if the run died between its two saves.

        def seen(batches):
            tokens = [b["decoder_target_tokens"][b["decoder_loss_weights"] > 0] for b in batches]
            return np.bincount(np.concatenate(tokens), minlength=259).tolist()

        assert params["seen"].tolist() == seen(unbroken[:12])
        given, step_once = [], train_step

        def train_step(params, batch):
            given.append(batch["decoder_target_tokens"])
            return step_once(params, batch)

        assert train(pathlib.Path("run"), 18)["seen"].tolist() == seen(unbroken)
        assert [g.tolist() for g in given] == [
            batch["decoder_target_tokens"].tolist() for batch in unbroken[10:]
        ]
        print(given[0].shape, [shard.data.shape for shard in given[0].addressable_shards])
    """
    assert output(JAX, checks) == f"(8, 32) {[(2, 32)] * 4}"
