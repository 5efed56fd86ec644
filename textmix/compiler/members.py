"""The tasks and mixtures at the places of a tree: their seeds, shares and caps."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from textmix.compiler import queue_names
from textmix.core import providers, seeds
from textmix.definitions import MixtureDefinition, Provider, StageRates, Units


@dataclasses.dataclass(frozen=True)
class Member:
    """A task or mixture at its place in a tree.

    Attributes:
      units: Those of its rates, if it is a mixture.
      share: Its part of the whole mixture, in the stage where that is largest.
      cap: Its `max_epochs`.
      parent: The mixture that draws from it.
      place: Its name in `queue_names`.
    """

    provider: Provider
    seed: int
    units: Units
    share: float = 1.0
    cap: float | None = None
    parent: MixtureDefinition | None = None
    place: str = ""

    @property
    def has_own_task_dataset(self) -> bool:
        """Whether it is a task whose mixture overrides `get_task_dataset`."""
        if self.parent is None or isinstance(self.provider, MixtureDefinition):
            return False
        return providers.is_overridden(self.parent, "get_task_dataset")

    def child(self, provider: Provider, share: float, caps: Mapping[str, float]) -> Member:
        assert isinstance(self.provider, MixtureDefinition)
        share = self.share * float(share)
        place = queue_names.place_below(self.place, provider.name)
        if isinstance(provider, MixtureDefinition):
            seed = seeds.derive(self.seed, provider.name)
            units = provider._units(self.units)
            return Member(provider, seed, units, share, None, self.provider, place)
        cap = caps.get(provider.name)
        return Member(provider, self.seed, self.units, share, cap, self.provider, place)


def own_mixing(provider: Provider) -> str | None:
    """Returns what mixes a provider's tasks in place of the schedule, if anything does."""
    if not isinstance(provider, MixtureDefinition):
        return None
    if providers.is_overridden(provider, "get_dataset"):
        return f"the get_dataset of {provider.name!r}"
    return "a sample_fn" if provider._samples_itself else None


def stage_shares(
    stages: Sequence[Mapping[Provider, float]], members: Sequence[Provider]
) -> np.ndarray:
    """Returns each member's share, with a row for each stage."""
    shares = np.array([[stage.get(member, 0.0) for member in members] for stage in stages])
    shares /= shares.max(axis=1, keepdims=True)  # This keeps their sum finite.
    return shares / shares.sum(axis=1, keepdims=True)


def summary_of(mixture: MixtureDefinition, stages: StageRates, units: Units) -> dict[str, Any]:
    """Returns what a state records of a mixture."""
    summary: dict[str, Any] = {
        "unit": units.unit,
        "stop_on_empty": mixture._stop_on_empty,
        "stages": [
            [point, {member.name: rate for member, rate in rates.items()}]
            for point, rates in stages.items()
        ],
    }
    if mixture._stage_unit:
        summary["stage_unit"] = mixture._stage_unit
    if mixture._caps:
        summary["max_epochs"] = mixture._caps
    return summary
