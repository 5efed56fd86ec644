"""The parts of torchtitan that run on a CPU: its configuration, model, loss and checkpoints."""

import itertools

import torch
from torch.distributed import pipelining

# torchtitan 0.4.0 is made for PyTorch 2.15, and imports two names for experts on GPUs from it.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(name, None)

from torchtitan.components.checkpointer import CheckpointManager  # noqa: E402
from torchtitan.components.checkpointer.base import DATALOADER  # noqa: E402

from textmix.torch.torchtitan import DataLoader  # noqa: E402

ROW = 32
STEP_ROWS = 8


def build(rank=0, rank_count=1, microbatch_rows=2, **fields):
    """Builds the loader with the arguments that torchtitan's `Trainer` gives."""
    fields = {"name": "lines", "num_tokens_per_train_step": STEP_ROWS * ROW} | fields
    return DataLoader.Config(**fields).build(
        dp_world_size=rank_count,
        dp_rank=rank,
        tokenizer=None,
        max_context_length=ROW,
        num_tokens_per_microbatch=microbatch_rows * ROW,
    )


def rows_of_steps(loader, count):
    """Returns this rank's rows of some training steps."""
    rank_rows = STEP_ROWS // loader.loader.shard_info.num_shards
    rows = (row for microbatch in loader for row in microbatch.input.view(-1, ROW).tolist())
    return [list(itertools.islice(rows, rank_rows)) for _ in range(count)]


class _Stateless:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def checkpointer(loader, folder):
    return CheckpointManager.Config(folder=str(folder), interval=1, keep_latest_k=0).build(
        model_parts=[torch.nn.Linear(1, 1)],
        optimizers=_Stateless(),
        lr_schedulers=_Stateless(),
        ema=None,
        extra_states={DATALOADER: loader},
        sd_adapter=None,
    )


def on_two_ranks():
    rank = torch.distributed.get_rank()
    layouts = {"data parallel": (rank, 2), "tensor parallel": (0, 1)}
    results = {}
    for layout, shard in layouts.items():
        loader = build(*shard)
        rows_of_steps(loader, 3)
        checkpointer(loader, layout).save(3)
        results[layout] = rows_of_steps(loader, 4)

    from_one = build(rank, 2)
    checkpointer(from_one, "one rank").load()
    return results | {"from one": rows_of_steps(from_one, 4)}
