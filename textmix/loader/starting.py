"""Makes the timeline of a new run, and chooses its lanes."""

from typing import Any

from absl import logging

from textmix import files
from textmix.compiler.members import tasks_of
from textmix.converters.base import FeatureConverter
from textmix.engine.engine import Recipe
from textmix.loader import arguments
from textmix.loader.lists import Lists
from textmix.loader.log import Log, Phase
from textmix.loader.runs import Run, as_json
from textmix.loader.timelines import Point, Timeline
from textmix.readers.requests import ReadRequest
from textmix.schedule import states

_SHARING_HOSTS = 8  # If more hosts than this tokenize one lane, that is logged.


def _default_lanes(one_lane: Run, phase: Phase) -> int:
    """Returns 1 if every task reads stored tokens, and else the number of hosts."""
    request = one_lane.request
    hosts = request.shard.num_shards
    sources = [getattr(task, "source", None) for task in tasks_of(one_lane.provider)]
    may_be_stored = request.use_cached or any(getattr(s, "_gives_ids", False) for s in sources)
    if hosts == 1 or not may_be_stored:
        return hosts

    recipe = one_lane.assembled(one_lane.provider, phase, {})
    return 1 if all(feed.is_stored for feed in recipe.feeds) else hosts


def log_shared_work(run: Run, recipe: Recipe) -> None:
    factor = run.request.shard.num_shards / run.lanes
    if factor > _SHARING_HOSTS and not all(feed.is_stored for feed in recipe.feeds):
        logging.warning(
            "The run has %d lanes, so each host runs the tasks' steps for %.0f times its own rows. "
            "If batches come late, give the Loader workers.",
            run.lanes,
            factor,
        )


def start(
    provider: Any,
    converter: FeatureConverter | None,
    request: ReadRequest,
    batch_size: int,
    lanes: int | None,
    listed: files.Listed,
) -> tuple[Timeline, Point]:
    """Returns a new run's timeline, and this host's point before step 0."""
    arguments.check_batch_size(batch_size, 1 if lanes is None else lanes, request.shard.num_shards)
    lists = Lists(tasks_of(provider))
    declared = {
        "name": provider.name,
        "batch_size": batch_size,
        "sequence_length": dict(request.sequence_length or {}),
        "exclude": lists.present,
    }
    outline = Phase().after(as_json(declared))  # Its mixtures are not known yet.
    if lanes is None:
        lanes = _default_lanes(Run(provider, converter, request, 1, lists, listed=listed), outline)

    run = Run(provider, converter, request, int(lanes), lists, listed=listed)
    examined = run.examine(provider, outline)
    run.declared = as_json(declared | {"mixtures": examined.mixtures})

    timeline = Timeline(run, Log.of([{"step": 0, **run.declared}]))
    (phase,) = timeline.log.phases
    run.remember(phase, examined)
    run.admit(phase)
    log_shared_work(run, examined.recipe)
    return timeline, timeline.opened(0, phase, dict.fromkeys(run.own_lanes, states.blank()))
