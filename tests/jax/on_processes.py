"""What each of test_batches.py's four processes does. The argument is the coordinator's port."""

import functools
import itertools
import json
import os
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax

import textmix.jax
from tests import lines


def join(port):
    # Unless told, the coordinator listens on every interface, and gloo on that of the host's name.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["RANK"]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
    )


def shardings():
    devices = np.array(jax.devices()).reshape(4, 2)  # A row for each process.
    one_each = Mesh(devices[:, 0].reshape(2, 2), ("data", "model"))
    return {
        "tensor parallel": NamedSharding(one_each, PartitionSpec("data")),
        "transposed": NamedSharding(one_each, PartitionSpec("model")),
        "context parallel": NamedSharding(one_each, PartitionSpec("data", "model")),
        "both axes": NamedSharding(one_each, PartitionSpec(("data", "model"))),
        "replicated": NamedSharding(one_each, PartitionSpec()),
        "two devices each": NamedSharding(Mesh(devices.flatten(), "data"), PartitionSpec("data")),
        "interleaved": NamedSharding(Mesh(devices.T.flatten(), "data"), PartitionSpec("data")),
    }


def read(sharding):
    """Returns the shard, and two global batches as the devices of this process see them."""
    shard = textmix.jax.shard_info(sharding)
    loader = lines.loader(batch_size=8, use_cached=True, shard_info=shard)
    gathered = jax.jit(lambda rows: rows, out_shardings=sharding.update(spec=PartitionSpec()))
    batches = itertools.islice(textmix.jax.batches(loader, sharding), 2)
    return {
        "shard": [shard.index, shard.num_shards],
        "rows": [gathered(batch["input_ids"]).addressable_data(0).tolist() for batch in batches],
    }


def error_of(action):
    try:
        action()
    except textmix.TextmixError as error:
        return str(error)
    return "no error"


def mistakes():
    by_process = lines.loader(batch_size=8, shard_info=textmix.ShardInfo(jax.process_index(), 4))
    overlapping = Mesh(np.array(jax.devices()[:6]).reshape(2, 3), ("data", "model"))
    sharding = shardings()["interleaved"]
    shard = textmix.jax.shard_info(sharding)
    own_seed = lines.loader(batch_size=8, shard_info=shard, seed=int(jax.process_index() == 2))
    restored = lines.loader(batch_size=8, shard_info=shard)
    start = restored.get_state()
    batches = textmix.jax.batches(restored, sharding)
    next(batches)
    restored.set_state(start if jax.process_index() == 3 else restored.get_state())
    return {
        "seed": error_of(lambda: next(textmix.jax.batches(own_seed, sharding))),
        "restore": error_of(lambda: next(batches)),
        "by process": error_of(
            lambda: textmix.jax.batches(by_process, shardings()["tensor parallel"])
        ),
        "overlapping": error_of(
            lambda: textmix.jax.shard_info(NamedSharding(overlapping, PartitionSpec("data")))
        ),
    }


if __name__ == "__main__":
    join(sys.argv[1])
    lines.register()
    results = {name: read(sharding) for name, sharding in shardings().items()}
    Path(f"{jax.process_index()}.json").write_text(json.dumps(results | mistakes()))
    jax.distributed.shutdown()
