"""The loss of each task, from the losses of the tokens in mixed and packed rows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from textmix.converters.causal import NO_LABEL
from textmix.core.errors import TextmixError
from textmix.loader.loader import Loader

# The converters that have weights name their labels and their weights so.
_WEIGHTS_OF_LABELS = {
    "decoder_target_tokens": "decoder_loss_weights",
    "encoder_target_tokens": "encoder_loss_weights",
}
_LABELS = (*_WEIGHTS_OF_LABELS, "labels")


def _labels(batch: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns a batch's labels, and whether each carries loss."""
    key = next((key for key in _LABELS if key in batch), None)
    if key is None:
        raise TextmixError(
            f"LossMeter needs one of {_LABELS}, but the batch has {list(batch)}. Give the Loader a "
            "feature_converter that makes labels, such as CausalLMFeatureConverter."
        )

    labels = np.asarray(batch[key])
    if key in _WEIGHTS_OF_LABELS:
        return labels, np.asarray(batch[_WEIGHTS_OF_LABELS[key]]) != 0
    return labels, labels != NO_LABEL


class LossMeter:
    """Adds up the losses of each task's tokens, over the batches of a loader with `task_ids=True`.

    Attributes:
      sums: All that has been added, as one float64 array. Its rows are the losses, the tokens and
        their bytes, with a column for each of the loader's `task_names`. Add it up over the
        data-parallel ranks, in place or by assignment, before you call `result`.
    """

    def __init__(self, loader: Loader):
        if not isinstance(loader, Loader):
            raise TextmixError(f"LossMeter needs a textmix.Loader, not {loader!r:.80}.")
        self._task_names = loader.task_names
        targets = loader.output_features.get("targets")
        self._token_bytes = targets.vocabulary.token_bytes() if targets else None
        self.reset()

    def reset(self) -> None:
        """Forgets all that has been added."""
        self.sums = np.zeros((3, len(self._task_names)))

    def add(self, batch: Mapping[str, Any], token_losses: Any) -> None:
        """Counts the labels of a batch that carry loss, each once, whatever its weight.

        Args:
          batch: As the loader gave it, in arrays or in tensors on the CPU.
          token_losses: Has the labels' shape. Position i is the loss of label i, in nats. So if
            the model shifts the labels itself, it is the loss of the logits at position i - 1.
        """
        if "task_ids" not in batch:
            raise TextmixError("The batch has no task_ids. Make its Loader with task_ids=True.")
        labels, has_loss = _labels(batch)
        token_losses = np.asarray(token_losses)
        if token_losses.shape != labels.shape:
            raise TextmixError(
                f"token_losses has the shape {token_losses.shape}, but the labels have "
                f"{labels.shape}. Give one loss for each label. If the model shifts the labels, "
                "put a column of zeros before its losses."
            )

        task_ids = np.asarray(batch["task_ids"])
        is_counted = has_loss & (task_ids >= 0)
        counted_tasks = task_ids[is_counted]

        def by_task(values: np.ndarray | None) -> np.ndarray:
            return np.bincount(counted_tasks, values, minlength=len(self._task_names))

        losses = by_task(token_losses[is_counted])
        tokens = by_task(None)
        byte_counts = by_task(self._bytes_of(labels[is_counted]))
        self.sums += np.stack([losses, tokens, byte_counts])

    def _bytes_of(self, labels: np.ndarray) -> np.ndarray:
        if self._token_bytes is None:
            return np.zeros(len(labels))
        # Stored ids may hold markers beyond the vocabulary, which stand for no text.
        is_known = labels < len(self._token_bytes)
        return self._token_bytes.take(labels, mode="clip") * is_known

    def result(self) -> dict[str, dict[str, float]]:
        """Returns each task's `loss` (a mean, in nats), `tokens` and `bits_per_byte`.

        The means of a task that has had no token are NaN. So is `bits_per_byte` if the
        vocabulary has no `token_bytes`.
        """
        results = {}
        columns = np.asarray(self.sums).T.tolist()
        for task, (loss_sum, tokens, byte_count) in zip(self._task_names, columns, strict=True):
            bits = loss_sum / math.log(2)
            results[task] = {
                "loss": loss_sum / tokens if tokens else math.nan,
                "tokens": round(tokens),
                "bits_per_byte": bits / byte_count if byte_count else math.nan,
            }
        return results
