"""What each rank does in the tests. The arguments are a function's name and the rendezvous."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import textmix.torch
from tests import lines, ranks
from textmix.torch import Dataset, shard_info

KINDS = ("streamed", "cached", "grouped")
LOSSES = ("loss", "loss/short", "loss/long", "eval_loss", "eval_loss/short", "eval_loss/long")


def launched(folder, name, count):
    """Returns what one of this file's functions returns on each of some new ranks."""
    ranks.run(count, folder, "-m", "tests.torch.on_ranks", name, "{rendezvous}")
    return [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(count)]


def error_of(action):
    try:
        action()
    except (textmix.TextmixError, dcp.CheckpointException) as error:
        return str(error)
    return "no error"


def dataset_of(kind):
    loader = lines.loader(use_cached=kind == "cached", shard_info=shard_info())
    return Dataset(loader, group=dist.group.WORLD if kind == "grouped" else None)


def restored_rows(kind):
    dataset = dataset_of(kind)
    dcp.load({"data": dataset}, checkpoint_id=kind)
    return lines.rows(dataset, 4)


def mistakes():
    import accelerate

    rank = dist.get_rank()
    everyone = dist.group.WORLD
    prepared = accelerate.Accelerator(cpu=True).prepare(
        DataLoader(dataset_of("streamed"), batch_size=None)
    )
    out_of_step = dataset_of("grouped")
    lines.rows(out_of_step, rank)
    own_seed = lines.loader(seed=rank, shard_info=shard_info())
    restored = dataset_of("grouped")
    restored.loader.set_rates({"long": 1 + rank, "short": 1})
    restored.loader.set_state(restored.loader.get_state())
    return {
        "restore": error_of(lambda: next(iter(restored))),
        "prepare": error_of(lambda: next(iter(prepared))),
        "shard": error_of(lambda: Dataset(lines.loader(), group=everyone)),
        "seed": error_of(lambda: Dataset(own_seed, group=everyone)),
        "step": error_of(out_of_step.state_dict),
    }


def fully_sharded_losses(family):
    import transformers

    from tests.torch import trainers

    getattr(trainers, family)().save_pretrained(family)
    dist.barrier()
    sharding = transformers.distributed.DistributedConfig(fsdp_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(family, distributed_config=sharding)
    trainer = trainers.make("sharded", model, trainers.dataset(task_ids=True), save_strategy="no")
    trainer.train()
    return {key: trainers.logged(trainer, key) for key in LOSSES}


def two():
    from tests.torch import trainers

    results = {}
    for kind in KINDS:
        dataset = dataset_of(kind)
        lines.rows(dataset, 3)
        dcp.save({"data": dataset}, checkpoint_id=kind)
        results[kind] = {"unbroken": lines.rows(dataset, 4), "restored": restored_rows(kind)}

    for kind in ("cached", "streamed"):
        data = trainers.dataset(use_cached=kind == "cached", task_ids=True)
        trainer = trainers.make(f"trainer-{kind}", data=data)
        trainer.train()
        results[kind] |= {key: trainers.logged(trainer, key) for key in LOSSES}
    for family in ("llama", "deepseek"):
        results[f"sharded {family}"] = fully_sharded_losses(family)
    return results | {"mistakes": mistakes()}


def three():
    results = {kind: restored_rows(kind) for kind in ("cached", "grouped")}
    return results | {"streamed": error_of(lambda: restored_rows("streamed"))}


def four():
    results = {}
    for names in [("dp", "tp"), ("tp", "dp")]:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)

        def make(group):
            return Dataset(lines.loader(shard_info=shard_info(group)), group=group)

        dataset = make(mesh["dp"])
        before = lines.rows(dataset, 2)
        dcp.save({"data": dataset}, checkpoint_id=names[0])
        restored = make(mesh.get_group("dp"))
        dcp.load({"data": restored}, checkpoint_id=names[0])
        results[names[0]] = before + lines.rows(restored, 2)
    return results | {"whole mesh": error_of(lambda: shard_info(mesh))}


def olmo_core():
    from tests.torch import olmo_runs

    return olmo_runs.on_two_ranks()


def torchtitan():
    from tests.torch import titan_runs

    return titan_runs.on_two_ranks()


if __name__ == "__main__":
    name, rendezvous = sys.argv[1:]
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
    lines.register()
    Path(f"{name}-{rank}.json").write_text(json.dumps(globals()[name]()))
    dist.barrier()
    dist.destroy_process_group()
