"""A loader's saved states: their files, and whether they fit a loader. See docs/resuming.md."""

import collections
import glob
import json
import re
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from textmix import files
from textmix.engine.errors import TextmixError, choices
from textmix.engine.streams import STATE_VERSION

_NAME = re.compile(r"loader-step-(\d+)-lanes-(\d+)-(\d+)-of-(\d+)-at-(\d+)\.json")
_KEYS = {"format_version", "settings", "step", "lanes"}


class NoSave(TextmixError, FileNotFoundError):
    """A folder holds no complete save."""


def write(directory: files.PathLike, state: Mapping[str, Any], lanes: range, total: int) -> None:
    span = f"lanes-{lanes[0]}-{lanes[-1]}-of-{total}"
    name = f"loader-step-{state['step']:09d}-{span}-at-{time.time_ns()}.json"
    files.write(files.join(directory, name), json.dumps(state, separators=(",", ":")).encode())


def read(directory: files.PathLike, lanes: range, step: int | None) -> list[Any]:
    """Returns the states for some lanes, of the complete save that was written last."""
    saves: dict[tuple[int, int], dict[int, tuple[int, str]]] = collections.defaultdict(dict)
    for path in files.list_files(files.join(glob.escape(str(directory)), "loader-step-*.json")):
        if match := _NAME.fullmatch(path.rpartition("/")[2]):
            at, first, last, total, written = map(int, match.groups())
            for lane in range(first, min(last, total - 1) + 1):
                saves[at, total][lane] = max(saves[at, total].get(lane, (0, "")), (written, path))
    whole = {key: found for key, found in saves.items() if len(found) == key[1]}
    if not (wanted := [found for key, found in whole.items() if step in (None, key[0])]):
        steps = sorted({at for at, _ in whole})
        raise NoSave(
            f"{directory} holds no save {'' if step is None else f'of step {step} '}that every "
            f"host finished. The complete saves are of the steps {steps[-20:]}. To start afresh "
            "when there is none, pass missing_ok=True."
        )
    latest = max(wanted, key=lambda found: min(found.values()))
    paths = {latest[lane][1] for lane in lanes if lane in latest} or {latest[0][1]}
    return [_load(path) for path in sorted(paths)]


def _load(path: str) -> Any:
    text = files.read(path)  # A StorageError is a ValueError, and is no sign of damage.
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TextmixError(
            f"{path} is damaged ({error}). Remove it to restore the save before it."
        ) from error


def _differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    found = {}
    for key in {**own, **saved}:
        if saved.get(key) != own.get(key):
            digested = key.startswith(("data", "preprocessors", "features"))
            values = f"was {saved.get(key)!r} and is now {own.get(key)!r}"
            both = key in saved and key in own
            found[key] = f"the {key} changed" if digested and both else f"{key} {values}"
    return found


def merged(
    states: Any, settings: Mapping[str, Any], lanes: range, ignore: Collection[str]
) -> tuple[int, list[Any]]:
    """Returns the step and these lanes' states, from the states of one or more hosts."""
    states = list(states) if isinstance(states, Sequence) else [states]
    changeable = {"data", "preprocessors", "features", "feature_converter"}
    for name in set(ignore) - changeable:
        raise TextmixError(f"Cannot ignore {name!r}. {choices(name, changeable, 'options')}")
    for state in states or [None]:
        if isinstance(state, Mapping) and state.get("format_version", 0) > STATE_VERSION:
            raise TextmixError("This state was saved by a newer textmix. Upgrade textmix.")
        if not isinstance(state, Mapping) or not state.keys() >= _KEYS:
            raise TextmixError(f"Expected what Loader.get_state returns, not {state!r:.80}.")
        differences = _differences(state["settings"], settings)
        if found := [why for key, why in differences.items() if key.split(" ")[0] not in ignore]:
            more = f"; and {len(found) - 8} more" if len(found) > 8 else ""
            raise TextmixError(
                f"This state belongs to another run: {'; '.join(found[:8])}{more}. Make the "
                "loader as it was made then, or start afresh."
            )
    if len(steps := {state["step"] for state in states}) > 1:
        raise TextmixError(f"The states are of different steps: {sorted(steps)}.")
    by_lane = {int(lane): each for state in states for lane, each in state["lanes"].items()}
    if lacking := [lane for lane in lanes if lane not in by_lane]:
        raise TextmixError(
            f"This host runs the lanes {lacking}, which the state lacks. Pass the list of all "
            "hosts' states, or use save and restore."
        )
    return steps.pop(), [by_lane[lane] for lane in lanes]
