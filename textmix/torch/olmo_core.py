"""A `Loader` as the data loader of OLMo-core's `Trainer`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from olmo_core.data import DataCollator, TextDataLoaderBase

from textmix.converters.causal import NO_LABEL, CausalLMFeatureConverter
from textmix.core.errors import TextmixError
from textmix.loader.loader import Loader
from textmix.torch import ranks
from textmix.torch.dataset import Dataset
from textmix.torch.segments import model_inputs

__all__ = ["DataLoader"]


def _document_lengths(position_ids: torch.Tensor) -> torch.Tensor:
    """Returns the lengths of each row's segments, its padding among them, and then zeros.

    [[0, 1, 2, 0, 1], [0, 1, 2, 3, 4]]  ->  [[3, 2], [5, 0]]
    """
    documents = (position_ids == 0).cumsum(-1) - 1
    lengths = documents.new_zeros(len(documents), int(documents.max()) + 1)
    return lengths.scatter_add(-1, documents, torch.ones_like(documents)).int()


class DataLoader(TextDataLoaderBase):
    """Gives OLMo-core's `Trainer` a loader's batches, and resumes on any number of ranks.

    The trainer's `global_batch_size`, which counts tokens, starts as the loader's. Its epochs are
    passes over a finite loader.

    Args:
      loader: Has `CausalLMFeatureConverter`, and the `shard_info` of the group.
      group: The data-parallel ranks: the train module's `dp_process_group`. The default is all.
      document_masks: Whether packed batches have `doc_lens`, with which attention stays inside a
        document. OLMo-core's `torch` backend, the only one for CPUs, refuses them.
      ignore, allow_changes: As for `Loader.set_state`, when a checkpoint is loaded.
    """

    def __init__(
        self,
        loader: Loader,
        *,
        group: Any = None,
        document_masks: bool = True,
        ignore: Collection[str] = (),
        allow_changes: bool = False,
    ):
        self._dataset = Dataset(loader, group=ranks.everyone() if group is None else group)
        converter = loader.feature_converter
        if not isinstance(converter, CausalLMFeatureConverter):
            raise TextmixError(
                "OLMo-core shifts the labels itself, so give the Loader "
                "feature_converter=textmix.CausalLMFeatureConverter()."
            )

        self.loader = loader
        self._has_document_masks = document_masks and bool(converter.pack)
        self._row_length = converter.get_model_feature_lengths(loader.sequence_length)["input_ids"]
        self._vocabulary = loader.output_features["targets"].vocabulary
        self._ignore = ignore
        self._allow_changes = allow_changes
        self._epoch: int | None = None
        super().__init__(
            collator=DataCollator(pad_token_id=self._vocabulary.pad_id or 0),  # For evaluators.
            work_dir=".",  # Nothing is written there.
            global_batch_size=loader.batch_size * self._row_length,
            dp_world_size=loader.shard_info.num_shards,
            dp_rank=loader.shard_info.index,
        )

    @property
    def global_batch_size(self) -> int:
        """The tokens of a batch on all ranks. `BatchSizeSchedulerCallback` sets it."""
        return self._global_batch_size

    @global_batch_size.setter
    def global_batch_size(self, tokens: int) -> None:
        rows, remainder = divmod(tokens, self._row_length)
        if remainder:
            raise TextmixError(
                f"A global batch of {tokens} tokens is no whole number of rows of "
                f"{self._row_length}."
            )
        if rows != self.loader.batch_size:
            self.loader.set_shape(batch_size=rows)
        self._global_batch_size = tokens

    @property
    def batches_processed(self) -> int:
        """Always 0, or the scheduler would put off a new size until it divides this count."""
        return 0

    @batches_processed.setter
    def batches_processed(self, count: int) -> None:
        pass

    @property
    def total_batches(self) -> None:
        """None, as packing decides how many there are."""
        return None

    def reshuffle(self, epoch: int | None = None, **kwargs: Any) -> None:
        """Begins an epoch, unless it is the one that a checkpoint has restored."""
        if epoch is None:
            epoch = (self._epoch or 0) + 1
        if self._epoch is not None and epoch != self._epoch:
            self.loader.start_next_pass()
        self._epoch = epoch

    def _converted(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        inputs = model_inputs(batch)
        label_mask = inputs["labels"] != NO_LABEL
        converted = {
            "input_ids": inputs["input_ids"],
            "label_mask": label_mask,
            # The trainer divides by a rank's labels, and a finite run may leave a rank with none.
            # It counts the positions of masked rows as labels, which keeps the gradients finite.
            "instance_mask": label_mask.any().repeat(len(label_mask)),
        }
        if self._has_document_masks:
            lengths = _document_lengths(inputs["position_ids"])
            converted |= {"doc_lens": lengths, "max_doc_lens": lengths.amax(-1).tolist()}
        return converted

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        self.global_batch_size = self.global_batch_size  # A restored loader may have another.
        yield from map(self._converted, self.loader)

    def get_mock_batch(self) -> dict[str, Any]:
        """Returns random tokens for the trainer's dry run. The loader does not move."""
        shape = (self.rank_batch_size // self._row_length, self._row_length)
        generator = torch.Generator().manual_seed(self.dp_rank)
        tokens = torch.randint(
            self._vocabulary.vocab_size, shape, generator=generator, device="cpu"
        )
        segment_ids = torch.ones_like(tokens)
        return self._converted({"input_ids": tokens, "labels": tokens, "segment_ids": segment_ids})

    def state_dict(self) -> dict[str, Any]:
        """Returns the position of the whole run. All ranks call it together."""
        return {
            "textmix": self._dataset.state_dict(),
            "epoch": self._epoch,
            "tokens_processed": self.tokens_processed,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from a state, at this object's `global_batch_size`.

        The scheduler then sets the size that is due. It scales the learning rate by that change,
        so it would train with too low a rate if it found the saved size in place.
        """
        if "textmix" not in state_dict:
            raise TextmixError(
                "This checkpoint's data loader was not textmix's. To start new data from its "
                "weights, load it with load_trainer_state=False."
            )
        self._dataset.load_state_dict(
            state_dict["textmix"], ignore=self._ignore, allow_changes=self._allow_changes
        )
        self._epoch = state_dict["epoch"]
        self.tokens_processed = state_dict["tokens_processed"]
