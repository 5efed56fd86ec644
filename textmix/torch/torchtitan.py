"""A `Loader` as the data loader of torchtitan.

torchtitan takes flat microbatches, and a training step may take several. A batch of the loader is
one training step, so the steps hold the same rows on any number of ranks:

    The step's rows    0 1 2 3 4 5 6 7
    On two ranks       rank 0: [0 1] [2 3]    rank 1: [4 5] [6 7]
    On one rank        [0 1] [2 3] [4 5] [6 7]
"""

import collections
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence
from torchtitan.components.data.loader import BaseDataLoader

from textmix.converters.causal import NO_LABEL, CausalLMFeatureConverter
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.loader.loader import Loader
from textmix.registry.mixture import Mixture
from textmix.registry.task import Task
from textmix.schedule.options import Packing
from textmix.torch import ranks
from textmix.torch.segments import model_inputs

__all__ = ["DataLoader"]


def _limited(packing: Packing, max_documents: int | None, rows: int) -> Packing:
    """Returns a packing with which so many rows never hold more than so many documents."""
    if max_documents is None:
        return packing
    if max_documents < rows:
        raise TextmixError(
            f"max_num_documents is {max_documents}, but a microbatch has {rows} rows, each with a "
            "document or more."
        )
    per_row = max_documents // rows
    return dataclasses.replace(packing, max_segments=min(per_row, packing.max_segments or per_row))


def _sequences(batch: Mapping[str, np.ndarray]) -> list[Any]:
    """Returns a batch's rows, with each label beside the token from which it is predicted."""
    labels = np.full_like(batch["labels"], NO_LABEL)
    labels[:, :-1] = batch["labels"][:, 1:]
    positions = model_inputs(batch)["position_ids"].numpy()
    is_padding = batch["segment_ids"] == 0
    return [
        TextSequence(
            input_ids=batch["input_ids"][row].astype(np.int64),
            labels=labels[row].astype(np.int64),
            positions=positions[row],
            padding_mask=is_padding[row],
        )
        for row in range(len(labels))
    ]


class DataLoader(BaseDataLoader):
    """Gives torchtitan the microbatches of a task or mixture, and resumes on any number of ranks.

    Set a trainer's `dataloader` to a `DataLoader.Config`. Its tokenizer is not used.

    Attributes:
      loader: The `Loader`, which has a batch for each training step.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        """The fields that are not described here are those of `Loader` and `Loader.set_state`.

        Attributes:
          num_tokens_per_train_step: The tokens of an update on all ranks, as in `training`.
          sequence_length: For tasks with `inputs`, how they and `targets` share a row. A row has
            the trainer's `max_context_length`, or a whole microbatch if that is shorter.
          packing: How examples fill the rows. `max_num_documents` limits its `max_segments`.
          repeat: Whether the data is endless. If not, it has one epoch.
        """

        name: str | Task | Mixture
        num_tokens_per_train_step: int
        split: str = "train"
        sequence_length: Mapping[str, int] | None = None
        packing: Packing = Packing()
        repeat: bool = True
        shuffle: bool = True
        seed: int = 0
        lanes: int | None = None
        use_cached: bool = False
        workers: int = 0
        ignore: tuple[str, ...] = ()
        allow_changes: bool = False

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **kwargs: Any,
    ):
        row_length = min(max_context_length, num_tokens_per_microbatch)
        step_tokens = config.num_tokens_per_train_step
        tokens_of_all_ranks = num_tokens_per_microbatch * dp_world_size
        if num_tokens_per_microbatch % row_length:
            raise TextmixError(
                f"A microbatch of {num_tokens_per_microbatch} tokens is no whole number of rows. "
                f"Make it a multiple of max_context_length, {max_context_length}."
            )
        if step_tokens <= 0 or step_tokens % tokens_of_all_ranks:
            raise TextmixError(
                f"num_tokens_per_train_step is {step_tokens}. Give the tokens of an update: a "
                f"multiple of {tokens_of_all_ranks}, which is a microbatch for each rank."
            )

        self._config = config
        self._microbatch_rows = num_tokens_per_microbatch // row_length
        self._waiting_rows: collections.deque[Any] = collections.deque()
        self.max_num_documents = config.max_num_documents
        packing = _limited(config.packing, config.max_num_documents, self._microbatch_rows)
        converter = CausalLMFeatureConverter(packing)
        sequence_length = config.sequence_length or {"targets": row_length}
        if converter.get_model_feature_lengths(sequence_length)["input_ids"] != row_length:
            raise TextmixError(f"sequence_length is {sequence_length}, but a row has {row_length}.")

        self.loader = Loader(
            config.name,
            config.split,
            sequence_length=sequence_length,
            batch_size=step_tokens // row_length,
            feature_converter=converter,
            shuffle=config.shuffle,
            seed=config.seed,
            num_epochs=None if config.repeat else 1,
            shard_info=ShardInfo(dp_rank, dp_world_size),
            lanes=config.lanes,
            use_cached=config.use_cached,
            workers=config.workers,
        )
        ranks.run_states(self.loader.get_state(), ranks.everyone())  # The ranks must agree.

        context = DatasetBuildContext(
            tokenizer=None,
            read_options=None,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collator = TextCollator.Config().build(context=context)

    def __iter__(self) -> Iterator[Any]:
        while True:
            if not self._waiting_rows:
                batch = next(self.loader, None)
                if batch is None:
                    return
                self._waiting_rows.extend(_sequences(batch))
            rows = [self._waiting_rows.popleft() for _ in range(self._microbatch_rows)]
            yield self._collator(rows)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position of the whole run. All ranks call it together, between steps."""
        if self._waiting_rows:
            raise TextmixError(
                "A training step has ended inside one of the loader's batches. Give the dataloader "
                "the trainer's num_tokens_per_train_step, and not "
                f"{self._config.num_tokens_per_train_step}."
            )
        return {"loader": json.dumps(ranks.run_states(self.loader.get_state(), ranks.everyone()))}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from a state that any number of ranks have saved."""
        states = json.loads(state_dict["loader"])
        config = self._config
        self.loader.set_state(states, ignore=config.ignore, allow_changes=config.allow_changes)
        self._waiting_rows.clear()

    def close(self) -> None:
        """Stops reading ahead."""
        self.loader.close()
