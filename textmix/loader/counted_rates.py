"""Rates that a function has counted belong to the run, so a restore keeps the saved ones."""

from collections.abc import Iterator, Mapping
from typing import Any

from textmix import fingerprints
from textmix.core import providers
from textmix.definitions import MixtureDefinition, Provider


def _mixtures_in(provider: Provider) -> Iterator[MixtureDefinition]:
    """Yields a mixture and each of its sub-mixtures once."""
    seen = set()
    waiting = [provider]
    while waiting:
        mixture = waiting.pop()
        if isinstance(mixture, MixtureDefinition) and mixture not in seen:
            seen.add(mixture)
            yield mixture
            waiting += [member for stage in mixture._stages.values() for member, _ in stage]


def _own_rates(mixture: MixtureDefinition) -> list[tuple[int, str, Any]]:
    """Returns each stage's point, with each member and its number or function."""
    rates = [
        (point, member.name, rate)
        for point, stage in mixture._stages.items()
        for member, rate in sorted(stage, key=lambda pair: pair[0].name)
    ]
    if providers.is_overridden(mixture, "get_rate"):
        rates.append((0, "get_rate", type(mixture).get_rate))  # type: ignore[attr-defined]
    return rates


def definitions(provider: Provider) -> dict[str, str]:
    """Returns a digest of how the rates are stated, for each mixture that has functions in it."""
    digests = {}
    for mixture in _mixtures_in(provider):
        below = sorted(_mixtures_in(mixture), key=lambda each: (each is not mixture, each.name))
        rates = [_own_rates(each) for each in below]
        if any(callable(rate) for own in rates for _, _, rate in own):
            digests[mixture.name] = fingerprints.digest(rates)[:16]
    return digests


def _sub_mixtures(declared: Mapping[str, Any], name: str) -> list[tuple[int, list[str]]]:
    """Returns those of each stage. Its tasks may differ, as one that is empty has no rate."""
    mixtures = declared["mixtures"]
    stages = mixtures[name]["stages"]
    return [(point, sorted(rates.keys() & mixtures.keys())) for point, rates in stages]


def kept(
    saved: Mapping[str, Any],
    saved_definitions: Mapping[str, str],
    own: Mapping[str, Any],
    own_definitions: Mapping[str, str],
) -> dict[str, Any]:
    """Returns what a loader declares, with the saved rates where the same functions gave them."""
    mixtures = dict(own["mixtures"])
    for name, summary in own["mixtures"].items():
        saved_name = saved["name"] if name == own["name"] else name
        saved_summary = saved["mixtures"].get(saved_name)
        is_same = name in own_definitions and own_definitions[name] == saved_definitions.get(
            saved_name
        )
        if (
            is_same
            and saved_summary
            and _sub_mixtures(saved, saved_name) == _sub_mixtures(own, name)
        ):
            mixtures[name] = {**summary, "stages": saved_summary["stages"]}
    return {**own, "mixtures": mixtures}
