"""What a state records of a loader's arguments, and how a restored loader may differ from them."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

from textmix import fingerprints
from textmix.converters.base import is_ready
from textmix.core.errors import TextmixError, choices
from textmix.fingerprints.tasks import TaskFingerprint
from textmix.schedule.options import Packing

Differences = dict[str, str]  # From what differs to a sentence that says how.

TaskFingerprints = Mapping[str, TaskFingerprint]

# The words that `ignore` takes, with the parts of a fingerprint for which each stands.
_IGNORABLE = {
    "data": ("data", "data_files"),
    "preprocessors": ("preprocessors", "own_method"),
    "features": ("features",),
    "feature_converter": (),
    "location": (),
}
_DATA_REMEDY = (
    "Put the data back as it was. For a run that takes in new files, cache the task, or add them "
    "as a new task and pass allow_changes=True."
)
_CONVERTER_OPTIONS = ("loss_on_targets_only", "mask_id")


def of_converter(converter: Any, bos_id: int, overflow: str | None) -> dict[str, Any] | None:
    """Describes a converter. For one of textmix's, this is enough to make it again.

    `bos_id` and `overflow` are what hold if the converter does not state them.
    """
    if converter is None:
        return None

    described: dict[str, Any] = {"class": type(converter).__name__}
    if "decoder_input_tokens" in getattr(converter, "MODEL_FEATURES", ()):
        stated = getattr(converter, "_bos_id", 0)
        described["bos_id"] = int(bos_id if stated is None else stated)
    if not is_ready(converter):
        return described | {"digest": fingerprints.digest(converter)[:16]}

    described["pack"] = False
    if converter.pack:
        packing = converter._packing or Packing()
        described["pack"] = dataclasses.asdict(packing) | {"overflow": packing.overflow or overflow}
    for option in _CONVERTER_OPTIONS:
        if hasattr(converter, f"_{option}"):
            described[option] = getattr(converter, f"_{option}")
    return described


def check_ignorable(ignore: Collection[str]) -> None:
    for word in set(ignore) - _IGNORABLE.keys():
        raise TextmixError(f"Cannot ignore {word!r}. {choices(word, _IGNORABLE, 'options')}")


def not_ignored(by_task: TaskFingerprints, ignore: Collection[str]) -> dict[str, TaskFingerprint]:
    """Returns fingerprints in which the ignored parts are unknown."""
    unknown = {part: None for word in ignore for part in _IGNORABLE[word]}
    return {task: dataclasses.replace(each, **unknown) for task, each in by_task.items()}


def value_differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Differences:
    return {
        key: f"{key} was {saved[key]!r} and is now {own[key]!r}"
        for key in own
        if saved[key] != own[key]
    }


def _files(count: int, size: int) -> str:
    return f"{count:,} {'file' if count == 1 else 'files'} of {size:,} bytes"


def _part_change(task: str, part: str, saved: Any, own: Any) -> str:
    if part == "lengths":
        return (
            f"the task {task} has a step that cuts, joins or drops examples by length, so it can "
            f"only go on with the lengths {saved}, or anew under another name"
        )
    if part == "data_files":
        return f"{task} had {_files(*saved)}, and now has {_files(*own)}"
    if part == "fields":
        return f"the parsed fields of {task}, which set its order, were {saved} and are now {own}"
    if part == "subset":
        return (
            f"the where, fraction or repeats of {task} changed, so it can only start anew, under "
            "another name and with allow_changes=True"
        )
    if part == "own_method":
        return f"the preprocessors in {task} changed"
    return f"the {part} of {task} changed"


def _changed_parts(saved: TaskFingerprint, own: TaskFingerprint) -> list[str]:
    """A part that one of the two does not know is no difference, unless None means "none"."""
    if saved == own:
        return []
    saved_parts = saved.parts()
    own_parts = own.parts()
    own_parts.pop("version", None)  # Its data tells whether a version has other examples.
    changed = [part for part, value in own_parts.items() if saved_parts.get(part, value) != value]
    for part in ("exclusions", "subset"):
        if (part in saved_parts) != (part in own_parts):
            changed.insert(0, part)
    return changed


def task_differences(saved: TaskFingerprints, own: TaskFingerprints) -> Differences:
    """Compares the fingerprints of tasks. A task that only one of the two has is no difference."""
    differences = {}
    for task in (task for task in own if task in saved):
        for part in _changed_parts(saved[task], own[task]):
            values = getattr(saved[task], part), getattr(own[task], part)
            differences[f"{part} of {task}"] = _part_change(task, part, *values)
    return differences


def _rate_change(saved: Mapping[str, float], own: Mapping[str, float]) -> str | None:
    """Says how the rates of one stage differ, unless they give the same shares."""
    names = sorted({*saved, *own})
    saved_total = sum(saved.values())
    own_total = sum(own.values())
    if all(
        math.isclose(saved.get(name, 0) / saved_total, own.get(name, 0) / own_total, abs_tol=1e-11)
        for name in names
    ):
        return None

    sentences = [
        f"the rate of {name!r} was {saved.get(name, 0):g} and is now {own.get(name, 0):g}"
        for name in names
        if not math.isclose(saved.get(name, 0), own.get(name, 0), rel_tol=1e-12)
    ]
    return _listed(sentences, 20, ", ")


def mixture_changes(name: str, saved: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """Says how a mixture's options and rates differ."""
    options = {
        "unit": "rate_unit",
        "stage_unit": "stage_unit",
        "stop_on_empty": "stop_on_empty_dataset",
        "max_epochs": "max_epochs",
    }
    changes = [
        f"the {option} of {name} was {saved.get(key)!r} and is now {own.get(key)!r}"
        for key, option in options.items()
        if saved.get(key) != own.get(key)
    ]

    saved_stages = dict(saved["stages"])
    own_stages = dict(own["stages"])
    if list(saved_stages) != list(own_stages):
        points = f"began at {list(saved_stages)} and now begin at {list(own_stages)}"
        return [*changes, f"the stages of {name} {points}"]
    for point, rates in saved_stages.items():
        if change := _rate_change(rates, own_stages[point]):
            stage = f" from {point} on" if point else ""
            changes.append(f"the rates of {name} changed{stage}: {change}")
    return changes


def mixture_differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Differences:
    """Compares the `mixtures` of two definitions. The name of the whole mixture does not count."""
    renamed = {
        own["name"] if name == saved["name"] else name: mixture
        for name, mixture in saved["mixtures"].items()
    }
    differences = {}
    for name in sorted({*renamed, *own["mixtures"]}):
        if name not in renamed or name not in own["mixtures"]:
            changes = [f"the mixture {name} is {'gone' if name in renamed else 'new'}"]
        else:
            changes = mixture_changes(name, renamed[name], own["mixtures"][name])
        if changes:
            differences[f"rates of {name}"] = "; ".join(changes)
    return differences


def _listed(sentences: list[str], most: int, between: str) -> str:
    more = [f"and {len(sentences) - most} more"] if len(sentences) > most else []
    return between.join([*sentences[:most], *more])


def describe(differences: Differences) -> str:
    return _listed(list(differences.values()), 8, "; ")


def refuse(differences: Differences, remedy: str | None = None) -> None:
    """Raises if there are any differences."""
    if differences:
        remedy = remedy or "Make the loader as it was made then, or start afresh."
        raise TextmixError(f"This state belongs to another run: {describe(differences)}. {remedy}")


def refuse_other_tasks(saved: TaskFingerprints, own: TaskFingerprints) -> None:
    """Raises if a task of a run has changed."""
    changed = {
        part
        for task in own.keys() & saved.keys()
        for part in _changed_parts(saved[task], own[task])
    }
    if changed:
        has_other_data = changed.intersection(_IGNORABLE["data"])
        refuse(task_differences(saved, own), _DATA_REMEDY if has_other_data else None)
