"""The loss of each task, from the logits that a transformers `Trainer` computes anyway."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from absl import logging

from textmix.converters.causal import NO_LABEL
from textmix.loader.loader import Loader
from textmix.loader.loss_meter import LossMeter

_POSITIONS_AT_ONCE = 512  # A float32 copy of all the logits could take gigabytes.


@torch.no_grad()
def _token_losses(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Returns the loss of each label, which the logits one position earlier predict."""
    labels = labels.to(logits.device)
    losses = torch.zeros(labels.shape, dtype=torch.float32, device=logits.device)
    row_count, row_length = labels.shape
    for row in range(row_count):
        for start in range(1, row_length, _POSITIONS_AT_ONCE):
            stop = min(start + _POSITIONS_AT_ONCE, row_length)
            predictions = logits[row, start - 1 : stop - 1].float()
            losses[row, start:stop] = torch.nn.functional.cross_entropy(
                predictions, labels[row, start:stop], ignore_index=NO_LABEL, reduction="none"
            )
    return losses


class TaskLosses:
    """Adds up each task's loss between two logs. It does nothing for batches without `task_ids`."""

    def __init__(self, loader: Loader):
        self._loader = loader
        self._meter: LossMeter | None = None
        # Of the step that is running:
        self._labels: torch.Tensor | None = None
        self._losses: torch.Tensor | None = None

    @contextlib.contextmanager
    def measuring(self, inputs: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
        """Surrounds a step, which calls `take_logits`. Yields the inputs without `task_ids`."""
        if "task_ids" not in inputs:
            yield inputs
            return

        self._meter = self._meter or LossMeter(self._loader)
        # Context parallelism cuts the labels in place.
        labels = self._labels = inputs["labels"].clone()
        self._losses = None
        try:
            yield {key: value for key, value in inputs.items() if key != "task_ids"}
        finally:
            self._labels = None

        if self._losses is None:
            logging.log_first_n(
                logging.WARNING,
                "The loss of each task is not logged, as TrainerMixin.compute_loss did not get "
                "logits for all labels. A fused loss, context parallelism, or a compute_loss that "
                "does not call super() has that effect.",
                1,
            )
            return
        # The copy waits for the device, so it comes after the backward pass has been started.
        self._meter.add({"labels": labels, "task_ids": inputs["task_ids"]}, self._losses.cpu())

    @property
    def awaits_logits(self) -> bool:
        return self._labels is not None and self._losses is None

    def take_logits(self, logits: Any) -> None:
        if hasattr(logits, "full_tensor"):  # Tensor parallelism may leave them divided.
            logits = logits.detach().full_tensor()
        labels = self._labels
        if labels is not None and torch.is_tensor(logits) and logits.shape[:2] == labels.shape:
            self._losses = _token_losses(logits, labels)

    def collect(self, prefix: str, group: Any, device: torch.device) -> dict[str, float]:
        """Returns `<prefix>/<task>` over all ranks, and starts anew. They call it together.

        Ranks that share a model count the same rows, which leaves the means as they are.
        """
        if self._meter is None:
            return {}
        if group is not None:
            sums = torch.from_numpy(self._meter.sums).to(device)
            torch.distributed.all_reduce(sums, group=group)
            self._meter.sums = sums.cpu().numpy()

        results = self._meter.result()
        self._meter.reset()
        return {
            f"{prefix}/{task}": result["loss"]
            for task, result in results.items()
            if result["tokens"]
        }
