"""Makes the timeline of a new run, and chooses its lanes."""

from absl import logging

from textmix.compiler.arguments import DatasetArguments
from textmix.compiler.resources import HostResources
from textmix.compiler.task_leaves import TaskLeaf
from textmix.converters.base import FeatureConverter
from textmix.definitions import Provider, TaskDefinition, tasks_of
from textmix.engine.engine import Engine
from textmix.engine.leaves import Leaf
from textmix.loader import arguments, counted_rates, list_checks
from textmix.loader.lists import Lists
from textmix.loader.log import Log, Phase
from textmix.loader.runs import Run, as_json
from textmix.loader.timelines import Point, Timeline
from textmix.order.defaults import SHARING_HOSTS
from textmix.preprocessors import bos, eos
from textmix.schedule import states


def _is_cheap_to_share(leaf: Leaf, hosts: int) -> bool:
    """Returns whether each host can afford to learn the lengths of a task for all hosts."""
    if not (isinstance(leaf, TaskLeaf) and leaf.is_stored):
        return False
    pipeline = leaf.compiled.pipeline
    if hosts <= SHARING_HOSTS:
        return pipeline.source.is_indexed

    # To add EOS or BOS to stored ids only where it is lacking, a step reads a token of each.
    adds_token = any(step.name in (eos.APPEND_EOS, bos.PREPEND_BOS) for step in pipeline.transforms)
    return not (pipeline.source.is_remote or (adds_token and leaf.data.task.source._gives_ids))


def _default_lanes(one_lane: Run, phase: Phase) -> int:
    """Returns 1 if the hosts can share a lane cheaply, and else the number of hosts."""
    hosts = one_lane.arguments.shard.num_shards
    tasks = [task for task in tasks_of(one_lane.provider) if isinstance(task, TaskDefinition)]
    may_be_indexed = one_lane.arguments.use_cached or all(task.source._gives_ids for task in tasks)
    if hosts == 1 or not may_be_indexed:
        return hosts

    engine = one_lane.assembled(one_lane.provider, phase, {})
    if hosts > SHARING_HOSTS and not engine.is_indexed:  # Even a converter may need the tokens.
        return hosts
    return 1 if all(_is_cheap_to_share(leaf, hosts) for leaf in engine.leaves) else hosts


def log_shared_work(run: Run, engine: Engine) -> None:
    factor = run.arguments.shard.num_shards / run.lanes
    if factor > SHARING_HOSTS and not all(leaf.is_stored for leaf in engine.leaves):
        logging.warning(
            "The run has %d lanes, so each host runs the tasks' steps for %.0f times its own rows. "
            "If batches come late, give the Loader workers.",
            run.lanes,
            factor,
        )


def start(
    provider: Provider,
    converter: FeatureConverter | None,
    given: DatasetArguments,
    batch_size: int,
    lanes: int | None,
    resources: HostResources,
) -> tuple[Timeline, Point]:
    """Returns a new run's timeline, and this host's point before step 0."""
    arguments.check_batch_size(batch_size, 1 if lanes is None else lanes, given.shard.num_shards)
    lists = Lists(tasks_of(provider))
    declared = {
        "name": provider.name,
        "batch_size": batch_size,
        "sequence_length": dict(given.sequence_length or {}),
        "exclude": lists.present,
    }
    outline = Phase().after(as_json(declared))  # Its mixtures are not known yet.
    if lanes is None:
        lanes = _default_lanes(Run(provider, converter, given, resources, 1, lists), outline)

    run = Run(provider, converter, given, resources, int(lanes), lists)
    examined = run.examine(provider, outline)
    run.declared = as_json(declared | {"mixtures": examined.mixtures})

    timeline = Timeline(run, Log.of([{"step": 0, **run.declared}]))
    (phase,) = timeline.log.phases
    run.remember(phase, examined)
    run.admit(phase)
    run.rate_definitions = counted_rates.definitions(provider)
    run.file_names = list_checks.digests(run, phase)
    log_shared_work(run, examined.engine)
    return timeline, timeline.opened(0, phase, dict.fromkeys(run.own_lanes, states.blank()))
