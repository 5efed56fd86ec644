"""Builds the plan of one task: source or cache, preprocessors, checks and trimming."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from textmix import files, fingerprints, service
from textmix.cache import directories, identity
from textmix.cache.read import splits as cached
from textmix.compiler import checks, losses, version_changes
from textmix.converters.datasets import trim_dataset
from textmix.converters.stages import RowTransform
from textmix.core import providers, seeds, streams, trimming
from textmix.core.errors import EmptyStreamError, TextmixError
from textmix.core.functions import add_kwargs_to_transform, parameters, unwrapped
from textmix.core.projection import Projection
from textmix.core.shards import WHOLE
from textmix.core.steps import Step, StreamTransform, Transform, describe, select
from textmix.core.streams import Opener, State, Stream
from textmix.definitions import TaskDefinition
from textmix.preprocessors import bos, eos, id_check, roles
from textmix.preprocessors.lengths import truncate_inputs_left
from textmix.preprocessors.pipeline import Pipeline, Preprocessor
from textmix.readers import epochs, indexed
from textmix.readers.exclusions import Exclusions
from textmix.readers.indexed import Index
from textmix.readers.plans import Plan
from textmix.readers.requests import Pin, ReadRequest
from textmix.registry import statistics
from textmix.sources.base import DataSource

_DIGEST_BYTES = 16 << 20  # How much of their data all tasks and lanes read to identify it.
# The steps that only trim, add BOS and EOS, or check.
_LIGHT_STEPS = (
    "select",
    "trim",
    bos.PREPEND_BOS,
    eos.APPEND_EOS,
    "check BOS",
    "check EOS",
    id_check.CHECK_IDS,
)


@dataclasses.dataclass(frozen=True)
class TaskPlan:
    """A task's plan for one lane, and what a mixture or a loader must know beside it.

    Attributes:
      index: Gives the same examples by their lengths, if that can be done.
      size, is_stored, is_revised, has_ids: As for a `Feed`.
    """

    plan: Plan
    index: Index | None = None
    size: Callable[[], int | None] = lambda: None
    is_stored: bool = False
    is_revised: bool = False
    has_ids: bool = False


def _data_digest(source: DataSource, request: ReadRequest) -> str:
    if request.order.version == 1:
        return identity.sampled_digest(source, request.split)
    budget = int(_DIGEST_BYTES * request.order_share / request.shard.num_shards)
    listing = request.host.memo.get((source, "listing"))
    return identity.quick_digest(source, request.split, budget_bytes=budget, listing=listing)


def _parsed_fields(pipeline: Pipeline) -> list[str]:
    """Returns the fields that are parsed. They fill the shuffle pools, and so set the order."""
    demand = pipeline.narrowed().demand or Projection()
    written = [f"{'.'.join(path) or 'all'} as written" for path in demand.written]
    return sorted([*map(".".join, demand.read | demand.kept), *written])


def _pin(task: TaskDefinition, request: ReadRequest) -> Pin | None:
    """Returns the version that a loader reads. Its default is the newest."""
    return None if request.caches is None else request.caches.get(task.name, [Pin()])[0]


def _cached_split(task: TaskDefinition, request: ReadRequest) -> Any:
    pin = _pin(task, request)

    def opened() -> Any:
        if pin is None:
            return cached.open_split(task, request.split)
        return cached.open_pinned(task, request.split, pin, request.order_version)

    return request.once((task, "cache", pin), opened)


def _origin(task: TaskDefinition, request: ReadRequest) -> tuple[Pipeline, Any, Any]:
    """Returns where the examples come from, with what gives their identity and their number."""
    if request.use_cached:
        split = _cached_split(task, request)
        digest = functools.partial(split.identity, request.order_version)
        pipeline = split.pipeline(task, request)
        if task.source._gives_ids:
            pipeline = dataclasses.replace(pipeline, schema=pipeline.schema.of_token_file())
        return pipeline, digest, lambda: split.rows
    if task.requires_caching:
        raise TextmixError("it may only be read from its cache. Pass use_cached=True.")
    return (
        Pipeline.of(task.source._epochs, request),
        functools.partial(_data_digest, task.source, request),
        functools.partial(statistics.rough_examples, task.source, request.split),
    )


def _finished(pipeline: Pipeline, task: TaskDefinition, request: ReadRequest) -> Pipeline:
    features = task.output_features
    pipeline = pipeline.with_roles(features)
    if task.source._gives_ids:
        pipeline = dataclasses.replace(pipeline, schema=roles.never_stripped(pipeline.schema))
    pipeline = pipeline.then(*roles.settle_ranks(pipeline.schema, features))
    checks.check_outputs(pipeline, features)
    if task.source._gives_ids:
        pipeline = pipeline.then(id_check.check_ids_step(pipeline.schema, features))
    if request.wanted.keep is not None:
        keys = [
            key for key in pipeline.schema.spec if key in features or key in request.wanted.keep
        ]
        pipeline = pipeline.then(select(pipeline.schema, keys))
    pipeline = pipeline.then(*checks.eos_warning(pipeline, features, request))
    pipeline = pipeline.then(*checks.check_bos(pipeline, features, request))
    given = (request.sequence_length or {}) if request.wanted.trims else {}
    lengths = {k: n for k, n in given.items() if k in features and k in pipeline.schema.spec}
    return pipeline.then(trimming.trim_step(pipeline.schema, lengths)) if lengths else pipeline


def _never_empty(plan: Plan, whole: Callable[[], Plan]) -> Plan:
    """Lets a lane that got no example of a tiny task repeat the whole task."""

    def stream(opener: Opener, state: State) -> Stream:
        is_whole, within = state or (False, None)
        if not is_whole:
            try:
                yield from ((block, [False, after]) for block, after in opener(within))
                return  # It has reached its max_epochs.
            except EmptyStreamError:
                within = None
        yield from ((block, [True, after]) for block, after in whole().open(within))

    def wrap(opener: Opener, share: float) -> Opener:
        return functools.partial(stream, opener)

    return plan.then(StreamTransform("repeat the whole task", plan.schema, wrap))


def _untrimmed(step: Preprocessor, task: TaskDefinition) -> Preprocessor:
    if unwrapped(step.function) is not eos.append_eos_after_trim:
        return step
    given = {"output_features": task.output_features, "sequence_length": None}
    return Preprocessor(
        step.index, add_kwargs_to_transform(task.preprocessors[step.index], **given)
    )


def _depends_on_lengths(task: TaskDefinition) -> bool:
    """Returns whether other lengths may turn a task's records into another number of examples."""
    return providers.is_overridden(task, "preprocess_postcache") or any(
        "sequence_length" in parameters(step)
        and unwrapped(step) not in (eos.append_eos_after_trim, truncate_inputs_left, trim_dataset)
        and not isinstance(getattr(unwrapped(step), "textmix_options", None), tuple)
        for step in task.preprocessors
    )


def _fingerprints(
    task: TaskDefinition, request: ReadRequest, pipeline: Pipeline, data: Callable[[], str]
) -> dict[str, Callable[[], Any]]:
    """Returns what gives each thing that decides a task's examples, for a loader's state."""
    makers: dict[str, Callable[[], Any]] = {
        "data": data,
        "preprocessors": lambda: identity.steps_digest(task, request.use_cached),
        "features": lambda: fingerprints.digest(task.output_features)[:16],
    }
    listing = request.host.memo.get((task.source, "listing"))
    if listing and listing.files and not request.use_cached:
        makers["data files"] = lambda: [len(listing.files), sum(f.size for f in listing.files)]
    version = _cached_split(task, request).version if request.use_cached else None
    if version and request.caches is not None:
        makers["version"] = lambda: version
    if request.shuffle and request.order.version > 1 and getattr(listing, "on_demand", None):
        makers["fields"] = functools.partial(_parsed_fields, pipeline)
    if _depends_on_lengths(task):
        makers["lengths"] = lambda: dict(request.sequence_length or {})

    def once(part: str) -> Any:
        with fingerprints.using_rules(request.order.version):
            return request.once((task, request.order_share, version, part), makers[part])

    return {f"{part} of {task.name}": functools.partial(once, part) for part in makers}


def _is_light(transform: Transform) -> bool:
    if not isinstance(transform, Step):
        return False
    return transform.name in _LIGHT_STEPS or indexed.renaming(transform) is not None


def _index(pipeline: Pipeline, plan: Plan, request: ReadRequest) -> Index | None:
    if pipeline.store is None or not indexed.holds_only_tokens(pipeline.schema):
        return None

    fetch, *later = pipeline.transforms
    edits = indexed.edits_of(later)
    names = [transform.name for transform in later]
    if edits is None or names.count(eos.APPEND_EOS) > 1 or names.count(bos.PREPEND_BOS) > 1:
        return None
    if not pipeline.store.is_remote:  # Its blocks never hold tokens, so they can be long.
        long_blocks = epochs.repeated(pipeline.source, request)
        plan = dataclasses.replace(plan, start=long_blocks.start)
    places = dataclasses.replace(plan, steps=(), schema=pipeline.source(0).schema)
    keys = indexed.token_keys(fetch.schema)
    return Index(places, pipeline.store, keys, edits, request.wanted.ids is not None)


def _is_revised(task: TaskDefinition, request: ReadRequest, pipeline: Pipeline) -> bool:
    """Returns whether a step that the run applies gave other examples under state format 2."""
    steps = task.preprocessors[task._cache_index :] if request.use_cached else task.preprocessors
    if any(hasattr(unwrapped(step), "textmix_revision") for step in steps):
        return True
    return any(isinstance(transform, RowTransform) for transform in pipeline.transforms)


def _with_exclusion(
    pipeline: Pipeline, start: Pipeline, task: Any, request: ReadRequest
) -> tuple[Pipeline, Exclusions]:
    """Returns a pipeline that drops the excluded documents as soon as its `start` reads them."""
    if not start.has_ids or pipeline.staged:
        raise TextmixError(
            "exclude needs the documents' ids. Those are unknown behind a source or step that "
            "works on a tf.data.Dataset, and in some older caches. Use map_python or filter_python "
            "for such a step, or build the cache again with --overwrite."
        )
    exclusions = request.once((task, "exclusions"), task._exclusions)
    later = pipeline.transforms[len(start.transforms) :]
    transforms = (*start.transforms, exclusions.step(start.schema), *later)
    return dataclasses.replace(pipeline, transforms=transforms), exclusions


def _build(task: Any, request: ReadRequest) -> TaskPlan:
    checks.check_lengths(task, request.sequence_length)
    if request.shuffle and not request.order.buffer:
        raise TextmixError("it has shuffle_buffer_size=None, which forbids shuffle=True.")

    steps = [] if request.use_cached else task._steps(True, None)
    steps += task._steps(False, request.sequence_length)
    if request.wanted.keep_overlong:
        steps = [_untrimmed(step, task) for step in steps]
    if request.service and task.exclude is not None:
        raise TextmixError("the tf.data service does not know ids, so it cannot exclude documents.")
    if request.service:
        served = _finished(service.jobs.pipeline(task, steps, request), task, request)
        return TaskPlan(served.plan(request))

    if task.exclude is not None:
        request = request.wanting(ids=task.id_field)
    start, data, size = _origin(task, request)
    pipeline = start
    for step in steps:
        pipeline = pipeline.apply(step, request)
    pipeline = _finished(pipeline, task, request)

    identifying = _fingerprints(task, request, pipeline, data)
    if task.exclude is not None and (request.wanted.excludes or not pipeline.has_ids):
        # The list then decides which examples there are, so a run cannot change it.
        pipeline, exclusions = _with_exclusion(pipeline, start, task, request)
        identifying[f"exclusions of {task.name}"] = lambda: exclusions.digest

    plan = dataclasses.replace(pipeline.plan(request), fingerprints=identifying)
    reading_steps = len(start.transforms)
    has_tokens = pipeline.store is not None or (task.source._gives_ids and not pipeline.staged)
    return TaskPlan(
        plan.then(*losses.counting_steps(plan.schema, request)),
        _index(pipeline, plan, request),
        (lambda: None) if pipeline.staged else size,
        is_stored=has_tokens and all(map(_is_light, pipeline.transforms[reading_steps:])),
        is_revised=_is_revised(task, request, pipeline),
        has_ids=pipeline.has_ids,
    )


def _plan_in_worker(task: TaskDefinition, request: ReadRequest, listed: files.Listed) -> Plan:
    # The parent has judged the caches. Code that was sent here may have another fingerprint.
    directories.set_global_cache_dirs(directories.get_global_cache_dirs(), allow_stale=True)
    with files.pinned(listed):
        return build(task, request).plan


def _with_workers(plan: Plan, task: TaskDefinition, request: ReadRequest) -> Plan:
    """Has worker processes run a plan's steps. Those are the same for every lane."""
    pin = _pin(task, request)

    def remote() -> Any:
        portable = request.hosted(workers=None, memo={})
        if pin and pin.version is None:  # A newer version may come before the worker starts.
            opened = Pin(_cached_split(task, request).version, since=pin.since)
            portable = dataclasses.replace(portable, caches={task.name: [opened]})
        make_plan = functools.partial(_plan_in_worker, task, portable)
        return request.host.workers.remote(make_plan, request.label)

    key = task, "workers", request.seed, pin, repr(request.wanted)
    return dataclasses.replace(plan, remote=request.once(key, remote))


def build(task: TaskDefinition, request: ReadRequest) -> TaskPlan:
    if len((request.caches or {}).get(task.name, ())) > 1:
        return version_changes.through_versions(functools.partial(build, task), request, task.name)
    if not request.use_cached:  # A cache knows its own splits, even if the source is gone.
        providers.check_split(task, request.split)
    buffer = request.order.buffer or task.shuffle_buffer_size
    request = dataclasses.replace(request.ordered(buffer=buffer), task=task.name)
    try:
        with streams.order_version(request.order.version):
            built = _build(task, request)
    except (TextmixError, OSError) as error:
        if str(error).startswith(f"Task {task.name!r}"):
            raise
        raise TextmixError(request.label + describe(error)) from error

    plan = _with_workers(built.plan, task, request) if request.host.workers else built.plan
    index = built.index
    if request.shard != WHOLE and request.epochs is None:
        seed = seeds.derive(request.seed, request.shard.index, "whole")
        whole: Any = functools.partial(
            build, task, dataclasses.replace(request, shard=WHOLE, seed=seed)
        )
        plan = _never_empty(plan, lambda: whole().plan)
        if index:
            places = _never_empty(index.places, lambda: whole().index.places)
            index = dataclasses.replace(index, places=places)
    return dataclasses.replace(built, plan=plan, index=index)
