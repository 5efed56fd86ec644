"""Starts a finite run again, as the next loop over a PyTorch dataset does."""

import dataclasses

from textmix.loader.log import Log, Phase
from textmix.loader.timelines import Point, Timeline
from textmix.schedule import states

_CARRIED_OVER = ("name", "mixtures", "batch_size", "sequence_length", "rates", "exclude")


def next_pass(timeline: Timeline, last: Phase) -> tuple[Timeline, Point]:
    """Returns a new run's timeline and its point before step 0.

    The run begins with the rates, shapes, exclusions and versions of the last phase. If it
    shuffles, each task has a new seed. A state holds those, so it restores in any pass.
    """
    run = timeline.run
    orders = dict(run.orders)
    if run.arguments.shuffle:
        for name, order in run.orders.items():
            orders[name] = order.reseeded("next pass")

    fingerprints = dict(run.fingerprints)
    for task, joins in last.joins.items():
        newest = joins[-1]
        fingerprints[task] = dataclasses.replace(
            fingerprints[task], version=newest.version, data=newest.data
        )

    resources = run.resources.renewed()
    run = dataclasses.replace(run, resources=resources, orders=orders, fingerprints=fingerprints)
    start = {"step": 0} | {field: getattr(last, field) for field in _CARRIED_OVER}
    timeline = Timeline(run, Log.of([start]))

    (phase,) = timeline.log.phases
    blank = timeline.after_change(states.blank(), phase)
    return timeline, timeline.opened(0, phase, dict.fromkeys(run.own_lanes, blank))
