"""Pretrains a small decoder on a cached task or mixture, with data-parallel ranks.

    textmix cache --module_import=my_tasks.py --output_cache_dir=cache
    torchrun --nproc_per_node=4 examples/pretrain.py --module_import=my_tasks.py \\
        --mixture_or_task=my_mix --tasks_additional_cache_dirs=cache --workdir=run

Run the command again to resume, on any number of ranks that divides --batch_size. The losses are
those of an unbroken run in one process, to rounding. Each step prints its loss, and that of each
task in its batch. Plain `python` runs it on one rank. It needs PyTorch.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from absl import app, flags
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import textmix.torch

textmix.define_flags(
    without=["feature_converter"], sequence_length={"targets": 128}, batch_size=24, use_cached=True
)
flags.DEFINE_string("workdir", None, "A folder that all ranks share.", required=True)
flags.DEFINE_integer("steps", 200, "The step at which training ends.", lower_bound=0)
flags.DEFINE_integer("save_every", 50, "The steps between checkpoints.", lower_bound=1)
flags.DEFINE_integer(
    "heads", 4, "The attention heads, which make the model's width.", lower_bound=1
)
flags.DEFINE_integer("layers", 2, "The model's depth.", lower_bound=1)
flags.DEFINE_float("learning_rate", 2e-3, "AdamW's learning rate.", lower_bound=0)
flags.DEFINE_bool("task_losses", True, "Whether to print the loss of each task.")
flags.DEFINE_string("init_method", "env://", "How the ranks find each other.")
FLAGS = flags.FLAGS

HEAD_WIDTH = 32
NO_LABEL = -100


class Block(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.queries_keys_values = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width))
        self.attention_output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, states: torch.Tensor, may_attend: torch.Tensor) -> torch.Tensor:
        projected = self.queries_keys_values(states).unflatten(-1, (3, -1, HEAD_WIDTH))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, may_attend)
        states = states + self.attention_output(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)


class Decoder(nn.Module):
    """A Transformer that takes `textmix.torch.model_inputs`, and returns logits."""

    def __init__(self, vocabulary_size: int, max_length: int):
        super().__init__()
        width = FLAGS.heads * HEAD_WIDTH
        self.tokens = nn.Embedding(vocabulary_size, width)
        self.positions = nn.Embedding(max_length, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(FLAGS.layers))
        self.logits = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, vocabulary_size))

    def forward(
        self, input_ids: torch.Tensor, position_ids: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        segments = (position_ids == 0).cumsum(-1)
        is_same_segment = segments[:, None, :, None] == segments[:, None, None, :]
        may_attend = is_same_segment.tril()

        states = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            states = block(states, may_attend)
        return self.logits(states)


class Checkpoints:
    """Distributed checkpoints of the model, the optimizer and the data, one for each save."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, dataset: textmix.torch.Dataset
    ):
        self._folder = Path(FLAGS.workdir) / "checkpoints"
        self._model = model
        self._optimizer = optimizer
        self._dataset = dataset

    def _state(self) -> dict[str, Any]:
        model_state, optimizer_state = get_state_dict(self._model, self._optimizer)
        return {"model": model_state, "optimizer": optimizer_state, "data": self._dataset}

    def save(self) -> None:
        dcp.save(self._state(), checkpoint_id=self._folder / f"{self._dataset.loader.step:09d}")

    def restore_latest(self) -> None:
        # The metadata is written last, so a checkpoint that a kill has cut short has none.
        whole = sorted(self._folder.glob("*/.metadata"))
        if not whole:
            return
        state = self._state()
        dcp.load(state, checkpoint_id=whole[-1].parent)
        set_state_dict(
            self._model,
            self._optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


def start_ranks() -> torch.device:
    """Joins the other ranks, if a launcher has started any. Returns this rank's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)

    shard = textmix.torch.shard_info()
    if shard.num_shards > 1:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, FLAGS.init_method, rank=shard.index, world_size=shard.num_shards
        )
    return device


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: dict[str, torch.Tensor]
) -> tuple[float, torch.Tensor]:
    """Makes one update. Returns the mean loss of all ranks, and the loss of each label of this."""
    inputs = textmix.torch.model_inputs(batch)
    labels = inputs["labels"][:, 1:]
    logits = model(**inputs)[:, :-1]
    token_losses = nn.functional.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), ignore_index=NO_LABEL, reduction="none"
    ).view_as(labels)
    loss_sum = token_losses.sum()

    # Ranks have different numbers of labels, so a mean of their means would depend on the ranks.
    totals = torch.stack([loss_sum.detach(), (labels != NO_LABEL).sum()])
    rank_count = 1
    if dist.is_initialized():
        dist.all_reduce(totals)
        rank_count = dist.get_world_size()
    total_loss, label_count = totals
    label_count = label_count.clamp(min=1)

    # DistributedDataParallel divides the gradients' sum by the number of ranks.
    (loss_sum * rank_count / label_count).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

    # Nothing predicts a row's first label, so it has a loss of zero.
    return float(total_loss / label_count), nn.functional.pad(token_losses.detach(), (1, 0))


def task_losses(meter: textmix.LossMeter) -> dict[str, float]:
    """Returns the loss of each task on all ranks, since the last call."""
    if dist.is_initialized():
        dist.all_reduce(torch.from_numpy(meter.sums))
    results = meter.result()
    meter.reset()
    return {f"loss/{task}": result["loss"] for task, result in results.items() if result["tokens"]}


def train(loader: textmix.Loader, device: torch.device) -> None:
    torch.manual_seed(FLAGS.seed)
    vocabulary = loader.output_features["targets"].vocabulary
    max_length = max(sum(FLAGS.sequence_length.values()), 32)  # check_packing's rows have 32.
    model: nn.Module = Decoder(vocabulary.vocab_size, max_length).to(device)
    textmix.torch.check_packing(model)

    group = None
    if dist.is_initialized():
        group = dist.group.WORLD
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), FLAGS.learning_rate)
    dataset = textmix.torch.Dataset(loader, group=group)
    checkpoints = Checkpoints(model, optimizer, dataset)
    checkpoints.restore_latest()

    meter = textmix.LossMeter(loader)
    saved_step = loader.step
    batches = iter(dataset)
    while loader.step < FLAGS.steps and (batch := next(batches, None)) is not None:
        on_device = {key: part.to(device) for key, part in batch.items()}
        loss, token_losses = train_step(model, optimizer, on_device)
        report = {"step": loader.step, "loss": loss}
        if FLAGS.task_losses:
            meter.add(batch, token_losses.cpu())
            report |= task_losses(meter)
        if loader.shard_info.index == 0:
            print(json.dumps(report), flush=True)
        if loader.step % FLAGS.save_every == 0:
            checkpoints.save()
            saved_step = loader.step

    if loader.step > saved_step:
        checkpoints.save()


def main(arguments: Sequence[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError(f"Unexpected argument {arguments[1]!r}. Write --name=value.")

    try:
        device = start_ranks()
        with textmix.loader_from_flags(
            feature_converter="causal_lm",
            shard_info=textmix.torch.shard_info(),
            task_ids=FLAGS.task_losses,
        ) as loader:
            train(loader, device)
    except textmix.TextmixError as error:
        raise SystemExit(str(error)) from None
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    app.run(main)
