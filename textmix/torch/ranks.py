"""Which rows a rank reads, and what the ranks of a group tell each other about their loaders."""

import os
from typing import Any

import torch

from textmix.core.errors import TextmixError
from textmix.core.shards import WHOLE, ShardInfo
from textmix.loader import states
from textmix.loader.loader import Loader


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def process_group(group: Any) -> Any:
    """Returns a process group as it is, or that of a one-dimensional `DeviceMesh`."""
    if hasattr(group, "get_group"):
        if group.ndim != 1:
            raise TextmixError(
                f"The mesh has {group.ndim} dimensions, named {group.mesh_dim_names}. Pass the "
                'one over which the batch is divided, such as mesh["dp"].'
            )
        return group.get_group()

    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TextmixError(
            "Expected a process group that holds this rank, or a one-dimensional DeviceMesh, "
            f"not {group!r:.80}."
        )
    return group


def shard_info(group: Any = None) -> ShardInfo:
    """Returns the `shard_info` for this rank's `Loader`.

    Args:
      group: The data-parallel ranks, as a process group or a one-dimensional `DeviceMesh`. The
        default is all ranks, or one host if the program was not launched on several.
    """
    if group is not None:
        group = process_group(group)
    if is_distributed():
        return ShardInfo(torch.distributed.get_rank(group), torch.distributed.get_world_size(group))

    # Trainers start the group late, so a loader is often made when only the launcher has spoken.
    world_size = int(os.environ.get("WORLD_SIZE") or 1)
    if world_size <= 1:
        return WHOLE
    if not os.environ.get("RANK"):
        raise TextmixError(
            f"WORLD_SIZE is {world_size}, but RANK is not set. Call "
            "torch.distributed.init_process_group before textmix.torch.shard_info."
        )
    return ShardInfo(int(os.environ["RANK"]), world_size)


def _gathered(value: Any, group: Any) -> list[Any]:
    values = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(values, value, group=group)
    return values


def check_shards(loader: Loader, group: Any) -> None:
    """Raises on every rank of a group unless each one's loader reads that rank's rows."""
    shards = _gathered(loader.shard_info, group)
    for rank, shard in enumerate(shards):
        if shard != ShardInfo(rank, len(shards)):
            raise TextmixError(
                f"Rank {rank} of the group's {len(shards)} has a Loader with {shard}. Make each "
                "with shard_info=textmix.torch.shard_info(group)."
            )


def everyone() -> Any:
    """Returns the group of all ranks, or None if the program runs alone."""
    return torch.distributed.group.WORLD if is_distributed() else None


def run_states(state: dict[str, Any], group: Any) -> list[dict[str, Any]]:
    """Returns states that cover every lane, the same on each rank. All ranks must call it.

    It raises on every rank if they are at different steps, or are not of one run.

    Args:
      state: That of this rank's loader.
      group: The ranks. With None, this one is alone.
    """
    if group is None:
        return [state]

    # Ranks that run the same lanes have equal states, so only the first of them sends its own.
    checksums = _gathered(state["checksum"], group)
    if len(set(checksums)) == 1:
        return [state]
    is_first = checksums.index(state["checksum"]) == torch.distributed.get_rank(group)
    sent = _gathered(state if is_first else None, group)

    distinct = [rank_state for rank_state in sent if rank_state is not None]
    try:
        states.merged(distinct)
    except TextmixError as error:
        raise TextmixError(f"The ranks' loaders disagree. {error}") from None
    return distinct
