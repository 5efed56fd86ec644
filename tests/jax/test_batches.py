"""`textmix.jax`, in one process and in four."""

import json
import socket

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import textmix.jax
from tests import lines, ranks
from textmix import ShardInfo, TextmixError


@pytest.fixture(autouse=True)
def files(tmp_path):
    lines.write(tmp_path)


@pytest.fixture
def sharding():
    return NamedSharding(Mesh(jax.devices()[:1], "data"), PartitionSpec("data", None))


def test_the_loaders_state_is_that_after_the_last_batch_given(sharding):
    assert textmix.jax.shard_info(sharding) == ShardInfo(0, 1)
    loader = lines.loader(num_epochs=1)
    batches = textmix.jax.batches(loader, sharding)
    first = next(batches)
    assert isinstance(first["labels"], jax.Array) and loader.step == 1
    assert lines.rows([first, *batches]) == lines.rows(lines.loader(num_epochs=1))


def test_what_is_no_sharding_or_another_shard_is_refused(sharding):
    with pytest.raises(TextmixError, match="Expected a sharding such as"):
        textmix.jax.shard_info(sharding.mesh)
    with pytest.raises(TextmixError, match=r"shard_info=textmix\.jax\.shard_info\(sharding\)"):
        textmix.jax.batches(lines.loader(shard_info=ShardInfo(0, 2)), sharding)


def test_integers_that_jax_would_cut_are_refused(sharding):
    def first_batch(token):
        source = textmix.InMemoryDataSource({"train": [{"targets": np.array([token])}]})
        vocabulary = textmix.PassThroughVocabulary(2**41)
        features = {"targets": textmix.Feature(vocabulary, add_eos=False, dtype=np.int64)}
        task = textmix.Task("wide", source, features, [])
        loader = textmix.Loader(task, sequence_length={"targets": 1}, batch_size=1)
        return next(textmix.jax.batches(loader, sharding))

    assert first_batch(7)["targets"].tolist() == [[7]]
    with pytest.raises(TextmixError, match="jax_enable_x64"):
        first_batch(2**40)


@pytest.mark.slow
def test_every_process_sees_the_whole_global_batch_under_any_sharding(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks.run(4, tmp_path, "-m", "tests.jax.on_processes", port)
    processes = [json.loads((tmp_path / f"{index}.json").read_text()) for index in range(4)]

    in_pairs = [[0, 2], [0, 2], [1, 2], [1, 2]]
    apart = [[0, 4], [1, 4], [2, 4], [3, 4]]
    shards = {
        "tensor parallel": in_pairs,
        "transposed": [[0, 2], [1, 2], [0, 2], [1, 2]],
        "context parallel": in_pairs,
        "both axes": apart,
        "replicated": [[0, 1]] * 4,
        "two devices each": apart,
        "interleaved": apart,
    }
    global_batches = lines.rows(lines.loader(batch_size=8, use_cached=True), 2)
    for name, expected_shards in shards.items():
        expected = global_batches
        if name == "interleaved":
            expected = [batch[::2] + batch[1::2] for batch in global_batches]
        assert [process[name]["shard"] for process in processes] == expected_shards, name
        assert [process[name]["rows"] for process in processes] == [expected] * 4, name

    assert all("seed was 0 and is now 1" in process["seed"] for process in processes)
    assert all("different steps: [0, 1]" in process["restore"] for process in processes)
    assert all("Make it with shard_info=" in process["by process"] for process in processes)
    assert all("overlap or differ" in process["overlapping"] for process in processes[:3])
    assert "Process 3 has no device" in processes[3]["overlapping"]
