"""A `Loader` as a PyTorch dataset, with a state that suits PyTorch's checkpoints."""

import inspect
import json
import re
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from absl import logging

from textmix.core.errors import TextmixError
from textmix.loader.loader import Loader
from textmix.torch import ranks

_NO_WORKERS = (
    "textmix.torch.Dataset cannot run in a DataLoader's worker, because each worker would give the "
    "same batches. Use DataLoader(..., num_workers=0), and pass workers= to the textmix.Loader."
)
_NOT_PREPARED = (
    "Leave the DataLoader of a textmix.torch.Dataset out of accelerator.prepare. It would divide "
    "each rank's rows again, and read a batch ahead of the saved state. Give the Loader "
    "shard_info=textmix.torch.shard_info(), and move each batch to accelerator.device. For a "
    "transformers Trainer, use textmix.torch.TrainerMixin."
)
_COMMON_KEY = "loader"
_SHARD_PREFIX = "shard_"
_SHARD_KEY = re.compile(rf"{_SHARD_PREFIX}\d+_of_\d+")
_CHECKPOINT_LOADER = "torch.distributed.checkpoint.state_dict_loader"


def as_tensors(value: Any) -> Any:
    """Integers become int64, which PyTorch's losses need. Text stays a NumPy array."""
    if isinstance(value, Mapping):
        return {key: as_tensors(part) for key, part in value.items()}
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return value
    if value.dtype.kind in "iu":
        value = value.astype(np.int64)
    return torch.from_numpy(value)


def _is_read_by_accelerate() -> bool:
    """`prepare` leaves no mark on a dataset, so only the callers can show it."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "accelerate.data_loader" in callers


def _is_loading_whole_run() -> bool:
    """Says whether `dcp.load` is the caller, and has a checkpoint with no key of a single rank.

    It asks for the keys to load before it shows the checkpoint, so only its own frame can tell.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_load = frame.f_globals.get("__name__") == _CHECKPOINT_LOADER
        if is_load and (reader := frame.f_locals.get("storage_reader")):
            names = [key.rpartition(".")[2] for key in reader.read_metadata().state_dict_metadata]
            return _COMMON_KEY in names and not any(map(_SHARD_KEY.fullmatch, names))
    return False


def _loader_states(state_dict: Any) -> list[Any]:
    """Returns the loaders' states that one `state_dict` holds."""
    keys = []
    if isinstance(state_dict, Mapping) and "finished" in state_dict:
        keys = [key for key in state_dict if key == _COMMON_KEY or key.startswith(_SHARD_PREFIX)]
    if not keys:
        raise TextmixError(f"Expected what Dataset.state_dict returns, not {state_dict!r:.80}.")

    states = []
    for key in keys:
        try:
            stored = json.loads(state_dict[key])
        except (TypeError, ValueError) as error:
            raise TextmixError(f"The {key!r} of this state is damaged: {error}.") from None
        states += stored if isinstance(stored, list) else [stored]
    return states


class Dataset(torch.utils.data.IterableDataset):
    """A loader's batches, as dicts of tensors. Use it alone, or with `DataLoader(batch_size=None)`.

    A loop over it continues from the loader's position. After a loop has reached the end of a
    finite loader, the next loop starts again at step 0, in a new order if the loader shuffles.

    Args:
      loader: Gives the batches. In a distributed run, it has this rank's `shard_info`.
      group: The data-parallel ranks, as for `shard_info`. They then check that their loaders
        agree, and each `state_dict` holds the whole run. All of them must make the dataset,
        call `state_dict` and `load_state_dict`, and restore the loader, together.
      ignore, allow_changes: As for `Loader.set_state`, when a checkpoint is loaded.
    """

    def __init__(
        self,
        loader: Loader,
        *,
        group: Any = None,
        ignore: Collection[str] = (),
        allow_changes: bool = False,
    ):
        if not isinstance(loader, Loader):
            raise TextmixError(f"Dataset needs a textmix.Loader, not {loader!r:.80}.")
        self.loader = loader
        self._group = None if group is None else ranks.process_group(group)
        self._ignore = ignore
        self._allow_changes = allow_changes
        self._is_finished = False
        self._compared_restores: int | None = None

        if self._group is not None:
            ranks.check_shards(loader, self._group)
            self._compare_ranks()
        elif ranks.is_distributed() and loader.shard_info.num_shards == 1:
            logging.log_if(
                logging.WARNING,
                "Every rank reads the same rows, as the Loader has one shard. For data "
                "parallelism, give it shard_info=textmix.torch.shard_info().",
                torch.distributed.get_world_size() > 1,
            )

    def _compare_ranks(self) -> None:
        """Raises if the ranks disagree. Only a start or a restore makes them ask each other."""
        if self._group is not None and self._compared_restores != self.loader.restore_count:
            ranks.run_states(self.loader.get_state(), self._group)
            self._compared_restores = self.loader.restore_count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if torch.utils.data.get_worker_info() is not None:
            raise TextmixError(_NO_WORKERS)
        if _is_read_by_accelerate():
            raise TextmixError(_NOT_PREPARED)
        return self._batches()

    def _batches(self) -> Iterator[dict[str, Any]]:
        if self._is_finished:
            self.loader.start_next_pass()
            self._is_finished = False
        self._compare_ranks()
        for batch in self.loader:
            yield as_tensors(batch)
            self._compare_ranks()
        self._is_finished = True

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch."""
        if self._group is not None:
            whole_run = json.dumps(ranks.run_states(self.loader.get_state(), self._group))
            return {_COMMON_KEY: whole_run, "finished": self._is_finished}

        # torch.distributed.checkpoint stores one copy of each key, and loads the keys that a new
        # dataset names. So the common key is for a loader that is made to run every lane, and a
        # rank that lacks some lanes, if only since a restore, has a key of its own.
        state = self.loader.get_state()
        is_made_whole = self.loader.starts_with_all_lanes
        is_whole = len(state["lanes"]) == state["settings"]["lanes"]

        if not is_made_whole and _is_loading_whole_run():  # That run began with other lanes.
            return {_COMMON_KEY: json.dumps(state), "finished": self._is_finished}

        keys = []
        if is_made_whole:
            keys.append(_COMMON_KEY)
        if not is_made_whole or not is_whole:
            shard = self.loader.shard_info
            keys.append(f"{_SHARD_PREFIX}{shard.index}_of_{shard.num_shards}")
        return {**dict.fromkeys(keys, json.dumps(state)), "finished": self._is_finished}

    def _leniency(self, ignore: Collection[str], allow_changes: bool) -> dict[str, Any]:
        """Returns the arguments of a restore, from those of a call and the dataset's own."""
        return {
            "ignore": ignore or self._ignore,
            "allow_changes": allow_changes or self._allow_changes,
        }

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        ignore: Collection[str] = (),
        allow_changes: bool = False,
    ) -> None:
        """Continues from a state, or from a list of all ranks' states if their number changed.

        `ignore` and `allow_changes` are those of `Loader.set_state`, beside the dataset's own.
        """
        is_list = isinstance(state_dict, list | tuple) and len(state_dict) > 0
        state_dicts: Any = state_dict if is_list else [state_dict]
        states = [state for part in state_dicts for state in _loader_states(part)]
        self.loader.set_state(states, **self._leniency(ignore, allow_changes))
        self._is_finished = bool(state_dicts[0]["finished"])
        self._compare_ranks()

    def __reduce__(self) -> NoReturn:
        raise TextmixError(f"{_NO_WORKERS} To save its position, call state_dict().")
