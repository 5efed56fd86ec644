"""Turns saved states into a timeline and a point on it, or says why they do not fit a loader."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from absl import logging

from textmix import files
from textmix.cache.read.version_differences import VersionChange
from textmix.compiler import default_bos, queue_names
from textmix.converters.base import is_ready
from textmix.core.errors import TextmixError
from textmix.loader import (
    arguments,
    caches,
    corrections,
    counted_rates,
    joining,
    list_checks,
    settings,
    tracing,
)
from textmix.loader.log import Change, Log, Phase
from textmix.loader.runs import Run
from textmix.loader.settings import Differences
from textmix.loader.states import Saved
from textmix.loader.timelines import LaneStates, Point, Timeline
from textmix.migrations import loader_states
from textmix.migrations.loader_states import OldSave

_SHAPES = ("batch_size", "sequence_length")


def _default_bos_id(fresh: Run, saved: Saved | OldSave) -> int | None:
    """Returns the saved `bos_id` if it can have been a default. That depends on the tasks."""
    converter = saved.settings["feature_converter"]
    bos_id = converter.get("bos_id") if isinstance(converter, Mapping) else None
    return bos_id if bos_id in default_bos.possible_ids(fresh.provider) else None


def _declared(fresh: Run, since_format: int) -> Mapping[str, Any]:
    """Returns the loader's definition, with the units that it has in a run of that format."""
    units = {mixture["unit"] for mixture in fresh.declared["mixtures"].values()}
    if since_format == fresh.arguments.since_format or "tokens" not in units:
        return fresh.declared
    arguments = dataclasses.replace(fresh.arguments, since_format=since_format)
    as_it_began = dataclasses.replace(fresh, arguments=arguments)
    examined = as_it_began.examine(fresh.provider, Phase().after(fresh.declared))
    return {**fresh.declared, "mixtures": examined.mixtures}


def _continuing(
    fresh: Run, saved: Saved | OldSave, inherited: Any, since_format: int, ignore: Collection[str]
) -> Run:
    return dataclasses.replace(
        fresh,
        arguments=dataclasses.replace(fresh.arguments, since_format=since_format),
        lanes=saved.settings["lanes"],
        inherited=inherited,
        declared=_declared(fresh, since_format),
        bos_id=_default_bos_id(fresh, saved),
        orders=dict(saved.orders),
        fingerprints=settings.not_ignored(saved.fingerprints, ignore),
    )


def _check_settings(
    saved: Mapping[str, Any], own: Mapping[str, Any], lanes: int | None, ignore: Collection[str]
) -> None:
    """`lanes` are those that the loader was given, if any."""
    own = {key: own[key] for key in saved} | {"lanes": lanes or saved["lanes"]}
    differences = settings.value_differences(saved, own)
    settings.refuse({key: change for key, change in differences.items() if key not in ignore})


def _migrated(old: OldSave, fresh: Run, lanes: int | None, ignore: Collection[str]) -> Saved:
    """Returns an earlier format's save as one whose log starts at its step."""
    digest = loader_states.converter_digest(fresh.converter, is_ready(fresh.converter))
    _check_settings(old.settings, {**fresh.settings, "feature_converter": digest}, lanes, ignore)

    run = _continuing(fresh, old, loader_states.OLD_DEFAULTS, old.since_format, ignore)
    start = {"step": old.step, **old.declared, "rates": old.rates}
    phase = Phase().after(start)
    engine = run.engine(phase)
    run.admit(phase)

    listed = run.resources.listed.values()
    is_remote = any(files.is_remote(file.path) for matches in listed for file in matches)
    if old.version == 1 and old.step and is_remote and "location" not in ignore:
        raise TextmixError(
            "This state has format 1, in which local and remote files give their examples in "
            "different orders, and it may have been saved on local files. If so, restore it on "
            'local files. If it was saved on these remote files, pass ignore=["location"].'
        )

    lane_states = old.lanes(engine)
    return Saved(
        step=old.step,
        settings=run.settings,
        declared=old.declared,
        orders=run.orders,
        fingerprints=run.fingerprints,
        log=[start],
        applied=1,
        lanes=lane_states,
        origin=lane_states,
    )


def _without_caps(declared: Mapping[str, Any]) -> dict[str, Any]:
    mixtures = {name: {**each, "max_epochs": None} for name, each in declared["mixtures"].items()}
    return {**declared, "mixtures": mixtures}


def _changes(
    saved: Saved, phase: Phase, declared: Mapping[str, Any], with_saved_rates: Mapping[str, Any]
) -> tuple[Change, Differences]:
    """Returns the change from a save's definition to a loader's, and what it is in words."""
    differences = settings.mixture_differences(saved.declared, declared)
    change: dict[str, Any] = {}
    if settings.mixture_differences(_without_caps(saved.declared), _without_caps(with_saved_rates)):
        change["rates"] = None  # Such an edit ends the rates that were set in mid-run.
    differences |= settings.value_differences(saved.declared, {"name": declared["name"]})
    if differences:
        change |= {"name": declared["name"], "mixtures": declared["mixtures"]}
        queues = queue_names.after_edit(
            queue_names.Outline(phase.name, phase.mixtures, phase.queues),
            queue_names.Outline(declared["name"], declared["mixtures"], {}),
        )
        if queues != phase.queues:
            change["queues"] = queues

    lists = declared["exclude"]
    saved_lists = saved.declared["exclude"]
    edited = {task for task in {*lists, *saved_lists} if lists.get(task) != saved_lists.get(task)}
    if edited:
        change["exclude"] = lists
        differences["exclude"] = f"the excluded documents of {', '.join(sorted(edited))} changed"

    for key in _SHAPES:  # A shape that `set_shape` has replaced may be given either way.
        if declared[key] not in (saved.declared[key], getattr(phase, key)):
            change[key] = declared[key]
            differences |= settings.value_differences(vars(phase), {key: declared[key]})
    return change, differences


def changed(timeline: Timeline, point: Point, change: Change) -> tuple[Timeline, Point]:
    """Returns the timeline with a change at a point, and the point after the change."""
    tracing.refuse_untraceable(point.engine, "A change in mid-run")
    timeline = timeline.branched(point.step, point.phase, change)
    run = timeline.run
    phase = timeline.log.phases[-1]
    arguments.check_batch_size(phase.batch_size, run.lanes, run.arguments.shard.num_shards)

    examined = run.examined(phase)
    tracing.refuse_untraceable(examined.engine, "A change in mid-run")
    if differences := settings.task_differences(run.fingerprints, examined.fingerprints):
        raise TextmixError(
            f"The run cannot go on with this change: {settings.describe(differences)}."
        )
    point = timeline.settled(point)
    run.admit(phase)
    return timeline, point


def _edited(
    timeline: Timeline, saved: Saved, change: Change, lanes: Collection[int]
) -> tuple[Timeline, LaneStates]:
    """Returns the timeline with an edit at a save's step, and some saved lanes after that edit."""
    phase = timeline.log.phases[saved.applied - 1]
    timeline = timeline.branched(saved.step, phase, {"is_edit": True, **change})
    lane_states = {lane: saved.lanes[lane] for lane in lanes}
    for phase in timeline.log.phases[saved.applied :]:
        for lane, state in lane_states.items():
            lane_states[lane] = timeline.after_change(state, phase)
    return timeline, lane_states


def _joins(timeline: Timeline, saved: Saved, change: Change, newer: list[VersionChange]) -> Change:
    """Returns the part of a change that takes in some versions, and corrects those of format 3."""
    last = timeline.log.phases[-1]
    may_need_correction = saved.is_of_format3 and last.joins
    if not newer and not may_need_correction:
        return {}

    without_them, lane_states = _edited(timeline, saved, change, saved.lanes)
    joins = (
        joining.corrections(without_them, saved.step, lane_states) if may_need_correction else {}
    )
    for task in joins:
        logging.warning("Task %r: the version that it is taking in now counts by document.", task)
    if newer:
        joins |= joining.newer_versions(without_them, saved.step, lane_states, last, newer)
    return {"joins": joins} if joins else {}


def restored(
    saved: Saved | OldSave,
    fresh: Run,
    lanes: int | None,
    ignore: Collection[str],
    allow_changes: bool,
) -> tuple[Timeline, Point]:
    """Returns where a loader continues.

    Args:
      saved: The states.
      fresh: The run of the loader as it was made.
      lanes: The number of lanes that it was given, if any.
      ignore, allow_changes: As for `Loader.set_state`.
    """
    settings.check_ignorable(ignore)
    if isinstance(saved, OldSave):
        saved = _migrated(saved, fresh, lanes, ignore)
    inherited = saved.settings["inherited"]
    run = _continuing(fresh, saved, inherited, saved.settings["since_format"], ignore)
    _check_settings(saved.settings, run.settings, lanes, ignore)

    timeline = Timeline(run, Log.of(saved.log), saved.origin)
    phase = timeline.log.phases[saved.applied - 1]
    newer = caches.newer_versions(run, timeline.log.phases[-1]) if allow_changes else []
    with_saved_rates = counted_rates.kept(
        saved.declared, saved.rate_definitions, run.declared, run.rate_definitions
    )
    if not newer:
        run.declared = with_saved_rates
    change, differences = _changes(saved, phase, run.declared, with_saved_rates)
    if not allow_changes:
        settings.refuse(differences, "Pass allow_changes=True to continue with these changes.")
    if lacking := [lane for lane in run.own_lanes if lane not in saved.lanes]:
        raise TextmixError(
            f"This host runs the lanes {lacking}, which the state lacks. Pass the list of all "
            "hosts' states, or use save and restore."
        )

    if saved.is_of_format3 and saved.step:
        corrected_lanes = corrections.continued(run, run.engine(phase), saved.lanes)
        saved = dataclasses.replace(saved, lanes=corrected_lanes)
    list_checks.check_renames(run, timeline.log.phases[-1], saved.file_names)
    timeline.remember(saved.step, phase, saved.lanes)
    change = {**change, **_joins(timeline, saved, change, newer)}
    differences |= {f"version of {each.task._cache_owner.name}": str(each) for each in newer}

    own: LaneStates = {lane: saved.lanes[lane] for lane in run.own_lanes}
    if change:
        timeline, own = _edited(timeline, saved, change, run.own_lanes)
        phase = timeline.log.phases[-1]

    arguments.check_batch_size(phase.batch_size, run.lanes, run.arguments.shard.num_shards)
    point = timeline.opened(saved.step, phase, own)
    run.admit(phase)
    run.file_names = list_checks.digests(run, timeline.log.phases[-1])
    saved_lists = saved.declared["exclude"].items()
    edited_lists = [task for task, _ in run.lists.present.items() - saved_lists]
    list_checks.check_names(run, phase, edited_lists)
    if change:
        tracing.refuse_untraceable(point.engine, "A change in mid-run")
    if differences:
        logging.warning("From step %d on, %s.", saved.step, settings.describe(differences))
    return timeline, point
