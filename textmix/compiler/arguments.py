"""The arguments that every way of asking for a task's or mixture's data has."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from textmix.core import seeds
from textmix.core.errors import TextmixError, check_positive
from textmix.core.shards import WHOLE, ShardInfo
from textmix.core.streams import STATE_VERSION
from textmix.definitions import Provider


@dataclasses.dataclass(frozen=True)
class DatasetArguments:
    """Those of `get_dataset`, checked. The compiler turns them into compiled tasks and orders.

    Attributes:
      since_format: That of the state or checkpoint in which the run began. A default that has
        changed since that release stays as it was.
      is_preview: Whether only the first few examples are wanted, so that no step need pass.
    """

    split: str = "train"
    sequence_length: Mapping[str, Any] | None = None
    shuffle: bool = False
    seed: int = 0
    num_epochs: int | None = 1
    shard: ShardInfo = WHOLE
    use_cached: bool = False
    service: str | None = None
    since_format: int = STATE_VERSION
    is_preview: bool = False


def lengths_by_feature(provider: Provider, sequence_length: Any) -> Any:
    """Takes a number for the length of a provider's one token feature. Other values stay."""
    if not isinstance(sequence_length, int | np.integer):
        return sequence_length
    check_positive("sequence_length", sequence_length)
    features = provider.output_features
    lengths = {
        key: int(sequence_length)
        for key, feature in features.items()
        if feature.rank and not feature.aligned_with
    }
    if len(lengths) != 1:
        raise TextmixError(
            f"A number as sequence_length stands for the one token feature, but {provider.name!r} "
            f"has {list(lengths)}. Give the length of each, as in sequence_length={lengths}."
        )
    return lengths


def checked(
    split: str | None,
    sequence_length: Mapping[str, Any] | None,
    *,
    shuffle: bool = False,
    seed: int | None = 0,
    num_epochs: int | None = 1,
    shard_info: ShardInfo | None = None,
    use_cached: bool = False,
    service: str | None = None,
) -> DatasetArguments:
    """Returns a user's arguments. A seed of None is drawn afresh."""
    if not isinstance(sequence_length, Mapping | None):
        raise TextmixError(
            f"sequence_length must be a dict, such as {{'targets': 512}}, not {sequence_length!r}."
        )
    if not isinstance(seed, int | np.integer | None):
        raise TextmixError(f"seed must be a whole number or None, not {seed!r}.")
    if not isinstance(shard_info, ShardInfo | None):
        raise TextmixError(f"shard_info must be a textmix.ShardInfo, not {shard_info!r}.")
    if not isinstance(split, str | None):
        raise TextmixError(f"split must be a name, such as 'train', not {split!r}.")
    if num_epochs is not None:
        check_positive("num_epochs", num_epochs)
    return DatasetArguments(
        split=str(split or "train"),
        sequence_length=sequence_length,
        shuffle=bool(shuffle),
        seed=seeds.or_random(seed),
        num_epochs=num_epochs,
        shard=shard_info or WHOLE,
        use_cached=bool(use_cached),
        service=service,
    )
