"""A loader's state, in format 4. docs/architecture.md shows a whole one."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from textmix.core.errors import TextmixError
from textmix.core.streams import STATE_VERSION
from textmix.fingerprints.tasks import TaskFingerprint
from textmix.loader import settings
from textmix.loader.log import Change, Log, digest_of
from textmix.loader.runs import as_json
from textmix.loader.timelines import LaneStates, Point, Timeline
from textmix.migrations import format3
from textmix.migrations.loader_states import OldSave
from textmix.order.orders import Order

FIRST_LOGGED_FORMAT = 3  # From this one on, a state has a log, and can make every step again.
_KEYS = {"format_version", "settings", "step", "lanes"}
_OF_THE_RUN = ("settings", "declared", "orders", "fingerprints", "log")


@dataclasses.dataclass(frozen=True)
class Saved:
    """The states of one or more hosts, put together.

    Attributes:
      settings, declared, orders, fingerprints, rate_definitions, file_names: Those of the `Run`.
      log: Its changes.
      applied: How many of them came before the step.
      lanes, origin: The saved lanes at the step, and at the log's start if they were migrated.
      is_of_format3: Whether the states are, so that some of the run's data may now be corrected.
    """

    step: int
    settings: Mapping[str, Any]
    declared: Mapping[str, Any]
    orders: Mapping[str, Order]
    fingerprints: Mapping[str, TaskFingerprint]
    log: Sequence[Change]
    applied: int
    lanes: LaneStates
    origin: LaneStates | None
    is_of_format3: bool = False
    rate_definitions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    file_names: Mapping[str, str] = dataclasses.field(default_factory=dict)


def state_of(timeline: Timeline, point: Point) -> dict[str, Any]:
    run = timeline.run
    state = {
        "format_version": STATE_VERSION,
        "step": point.step,
        "settings": run.settings,
        "declared": run.declared,
        "orders": {name: vars(order) for name, order in run.orders.items()},
        "fingerprints": {task: each.parts() for task, each in run.fingerprints.items()},
        "rate_definitions": run.rate_definitions,
        "file_names": run.file_names,
        "log": timeline.log.changes,
        "applied": point.phase.index + 1,
        "lanes": point.states(),
        "origin": timeline.origin,
    }
    state = as_json(state)
    state["timeline"] = digest_of([state[key] for key in _OF_THE_RUN])
    return state | {"checksum": digest_of(state)}


def _plain(value: Any) -> Any:
    """A checkpoint library may hand a state back with its own mappings, and NumPy's numbers."""
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "tolist"):
        raise TextmixError(f"Expected what Loader.get_state returns, not {value!r:.80}.")
    return value.tolist()


def check(state: Any, name: str = "This state") -> None:
    """Raises unless a state is whole, and of a format that this release reads."""
    if not isinstance(state, Mapping) or "format_version" not in state:
        raise TextmixError(f"Expected what Loader.get_state returns, not {state!r:.80}.")

    version = state["format_version"]
    if type(version) is int and version > STATE_VERSION:
        raise TextmixError(f"{name} was saved by a newer textmix. Upgrade textmix.")
    if type(version) is not int or version < 1 or not state.keys() >= _KEYS:
        raise TextmixError(f"{name} is damaged: its format_version or its keys are wrong.")

    if version >= FIRST_LOGGED_FORMAT or "checksum" in state:
        content = {key: value for key, value in state.items() if key != "checksum"}
        if state.get("checksum") != digest_of(content):
            raise TextmixError(f"{name} is damaged: it fails its checksum.")


def _upgraded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    return format3.upgraded(state) if state["format_version"] == 3 else state


def _fingerprints(state: Mapping[str, Any]) -> dict[str, TaskFingerprint]:
    return {task: TaskFingerprint(**parts) for task, parts in state["fingerprints"].items()}


def _cache_versions(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns the versions that each cached task has had, from the first."""
    joins = Log.of(state["log"]).phases[-1].joins
    return {
        task: [fingerprint.version, *(join.version for join in joins.get(task, ()))]
        for task, fingerprint in _fingerprints(state).items()
        if fingerprint.version
    }


def _version_differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, str]:
    first_versions = _cache_versions(first)
    second_versions = _cache_versions(second)
    return {
        task: (
            f"one host reads version {' and then '.join(versions)} of the cache of {task}, and "
            f"another {' and then '.join(second_versions[task])}"
        )
        for task, versions in first_versions.items()
        if second_versions.get(task, versions) != versions
    }


def disagreement(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    """Says how two hosts' states are of different runs or timelines."""
    first = _upgraded(first)
    second = _upgraded(second)
    if versions := _version_differences(first, second):
        return (
            f"Their data differs: {settings.describe(versions)}. A build may have ended between "
            "their starts or their restores."
        )

    differences = settings.value_differences(first["settings"], second["settings"])
    differences |= settings.task_differences(_fingerprints(first), _fingerprints(second))
    if differences:
        return (
            f"From one host to another, {settings.describe(differences)}. Every host must have the "
            "same arguments, and see the same files."
        )
    return (
        "They have different mixtures, shapes or changes. Every host must call set_rates, "
        "set_shape and skip at the same step, with the same arguments."
    )


def merged(given: Any) -> Saved | OldSave:
    """Returns what one state says, or several hosts' states together."""
    given = json.loads(json.dumps(given, default=_plain))
    states = given if isinstance(given, list) and given else [given]
    for state in states:
        check(state)
    for key, what in [("step", "steps"), ("format_version", "formats")]:
        values = sorted({state[key] for state in states})
        if len(values) > 1:
            raise TextmixError(f"The states are of different {what}: {values}.")

    first = states[0]
    if first["format_version"] < FIRST_LOGGED_FORMAT:
        return OldSave(states)
    for state in states:
        if (state["timeline"], state["applied"]) != (first["timeline"], first["applied"]):
            raise TextmixError(f"The states are not of one run. {disagreement(first, state)}")

    def joined(key: str) -> LaneStates:
        return {int(number): lane for state in states for number, lane in state[key].items()}

    first = _upgraded(first)
    return Saved(
        step=first["step"],
        settings=first["settings"],
        declared=first["declared"],
        orders={name: Order(**order) for name, order in first["orders"].items()},
        fingerprints=_fingerprints(first),
        log=first["log"],
        applied=first["applied"],
        lanes=joined("lanes"),
        origin=None if first["origin"] is None else joined("origin"),
        is_of_format3=states[0]["format_version"] == 3,
        rate_definitions=first.get("rate_definitions", {}),
        file_names=first.get("file_names", {}),
    )
