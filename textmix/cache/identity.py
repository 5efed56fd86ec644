"""What identifies a task's data: the same on any machine, and wherever the files are copied."""

import bisect
import contextlib
import functools
import hashlib
import inspect
import itertools
import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from absl import logging

from textmix import files, fingerprints
from textmix.cache import call_graph
from textmix.core import providers
from textmix.core.dtypes import dtype_of
from textmix.core.functions import function_name, is_defined_in, unwrapped
from textmix.definitions import TaskDefinition
from textmix.fingerprints import code
from textmix.guards import stored_ids
from textmix.preprocessors import seqio_tokens
from textmix.readers.chunks import Listing
from textmix.runtime import threads
from textmix.sources.base import DataSource

_Range = tuple[files.File, int, int]  # A file, and where to start and stop reading it.

_THIS_PROCESS = uuid.uuid4().hex
_READ_BYTES = 8 << 20
_SAMPLED_FILES = 16
_SAMPLED_BYTES = 1 << 16
_WHOLLY_HASHED = 256 << 20

# These decide `quick_digest`, so a change to one needs a new version of the loader's state.
_SMALL_SPLIT_BYTES = 256 << 10
_MAX_WHOLE_FILES = 256
_MIN_BUDGET_BYTES = 32 << 10
_MAX_SAMPLES = 16
_MIN_SAMPLE_BYTES = 8 << 10
_BYTES_PER_SAMPLED_BYTE = 32


def remembered(key: Any, make: Callable[[], Any]) -> Any:
    """Returns what `make` gave for this key before, if it is still on this machine's disk."""
    path = files.home() / "memos" / f"{fingerprints.digest(key)}.json"
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        value = make()
    try:
        files.write(path, json.dumps(value).encode())
    except OSError as error:
        logging.log_first_n(logging.WARNING, "Cannot remember counts: %s", 1, error)
    return value


def short_digest(text: str) -> str:
    """Returns a digest of a text, much sooner than `fingerprints.digest`."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]


def stamp(file: files.File) -> str:
    """Returns what changes when a file is moved or written."""
    version = file.version or _THIS_PROCESS  # Without versions, no earlier result can be trusted.
    return hashlib.sha256(repr((file.path, file.size, version)).encode()).hexdigest()[:16]


def content(file: files.File) -> str:
    """Returns a digest of all of a file's bytes."""
    if isinstance(file, files.DescribedFile):
        return short_digest(repr((file.size, file.version)))

    def read() -> str:
        total = hashlib.sha256()
        for start in range(0, file.size, _READ_BYTES):
            total.update(files.read(file, start, start + _READ_BYTES))
        return total.hexdigest()[:32]

    return read() if file.size < _READ_BYTES else remembered(["content", stamp(file)], read)


def contents(listed: Sequence[files.File]) -> str:
    jobs = (((lambda file=file: content(file)), None) for file in listed)
    return fingerprints.digest([each for each, _ in threads.in_parallel(jobs, threads.count())])


def outline(listed: Sequence[files.File], reader: str) -> dict[str, str]:
    """Returns the parts of a split's fingerprint that take no reading."""
    return {
        "reader": fingerprints.digest(reader),
        "stamps": fingerprints.digest(list(map(stamp, listed))),
        "sizes": fingerprints.digest([file.size for file in listed]),
    }


@fingerprints.using_rules(1)
def sampled_digest(source: DataSource, split: str) -> str:
    """Returns the fingerprint that a format 1 state holds. It must never change."""
    listed, reader = source._contents(split)
    if sum(file.size for file in listed) <= _WHOLLY_HASHED:
        return fingerprints.digest([reader, contents(listed)])[:16]
    sampled = listed[:: -(-len(listed) // _SAMPLED_FILES)]
    samples = [files.read(f, f.size // 2, f.size // 2 + _SAMPLED_BYTES) for f in sampled]
    return fingerprints.digest([reader, [file.size for file in listed], samples])[:16]


def _sampled_ranges(listed: Sequence[files.File], budget_bytes: int) -> list[_Range]:
    """Returns ranges at even steps through all the files, from the first byte to the last."""
    ends = list(itertools.accumulate(file.size for file in listed))
    if not (total := ends[-1] if ends else 0):
        return []
    if total <= max(budget_bytes, _SMALL_SPLIT_BYTES) and len(listed) <= _MAX_WHOLE_FILES:
        return [(file, 0, file.size) for file in listed]
    spent = min(budget_bytes, total // _BYTES_PER_SAMPLED_BYTE)
    count = min(max(spent // _MIN_SAMPLE_BYTES, 2), _MAX_SAMPLES)
    length = max(spent // count, 1)
    ranges = []
    for sample in range(count):
        position = (total - 1) * sample // (count - 1)
        index = bisect.bisect_right(ends, position)
        file = listed[index]
        start = max(0, min(position - (ends[index] - file.size), file.size - length))
        ranges.append((file, start, start + length))
    return ranges


def quick_digest(
    source: DataSource,
    split: str,
    *,
    budget_bytes: int = _MIN_BUDGET_BYTES,
    listing: Listing | None = None,
) -> str:
    """Returns the fingerprint of a split that a loader's state holds, from format 2 on.

    It covers the reader's options, the size of every file, and at most `budget_bytes` of content.
    A split of at most 256 files is hashed whole if it fits the budget or 256 KiB. Of any other, up
    to 16 samples and 1/32 of the bytes are hashed, so an edit that keeps a file's size may be
    missed. The result depends on `budget_bytes`, and not on where the files are stored.

    Args:
      source: The task's source.
      split: The split to identify.
      budget_bytes: How much may be read.
      listing: The source's listing of the split, if the caller has made it already.
    """
    listed, reader = source._contents(split, listing)

    def sample(part: _Range) -> str:
        return hashlib.sha256(files.read(*part)).hexdigest()

    readable = [file for file in listed if not isinstance(file, files.DescribedFile)]
    ranges = _sampled_ranges(readable, budget_bytes)
    samples = files.map_requests(sample, ranges, [file.path for file, _, _ in ranges])
    parts = [reader, [file.size for file in listed], samples]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _names_in(method: Any) -> list[str]:
    """Returns the names in a method's code. Under `functools.wraps`, any layer may be a user's."""
    layers = [inspect.unwrap(method)]
    while fingerprints.current_rules() > 1 and hasattr(method, "__wrapped__"):
        layers.append(method)
        method = method.__wrapped__
    return [
        name for each in filter(inspect.isfunction, layers) for name in code.names_in(each.__code__)
    ]


def method_digest(provider: object, name: str) -> str:
    """Returns a digest of a subclass's method, and of the members of the instance that it names."""
    method = getattr(type(provider), name)
    members = {}
    waiting = [method]
    while waiting:
        for key in _names_in(waiting.pop()):
            member = inspect.getattr_static(provider, key, None)
            member = getattr(member, "fget", member)
            if key in members or (inspect.isfunction(member) and is_defined_in(member, "textmix")):
                continue
            members[key] = member
            waiting += [member] if inspect.isfunction(member) else []
    return fingerprints.digest([method, {k: v for k, v in members.items() if v is not None}])


def _step_digest(task: TaskDefinition, step: Callable[..., Any]) -> str:
    """SeqIO's tokenizing steps have the names of ours, and differ on features of several texts."""
    nested = any(each.add_eos and each.rank > 1 for each in task.output_features.values())
    differs = nested and unwrapped(step) in seqio_tokens.STEPS
    return fingerprints.digest([step, "one EOS"] if differs else step)


def steps_digest(task: TaskDefinition, use_cached: bool) -> str:
    """Returns the fingerprint of the steps that a run applies, for a loader's state."""
    parts: list[Any] = list(task.preprocessors[(task._cache_index or 0) * use_cached :])
    parts += [] if task.version is None else [{"version": task.version}]
    if fingerprints.current_rules() > 1:
        methods = ["preprocess_precache", "preprocess_postcache"][use_cached:]
        parts += [
            method_digest(task, name) for name in methods if providers.is_overridden(task, name)
        ]
    return fingerprints.digest(parts)[:16]


def steps_before_mark(task: TaskDefinition) -> list[Any]:
    """Returns the code that makes a task's cache."""
    steps: list[Any] = list(task.preprocessors[: task._cache_index])
    if providers.is_overridden(task, "preprocess_precache"):
        steps.append(getattr(task, "preprocess_precache"))  # noqa: B009
    return steps


def _revisions(task: TaskDefinition) -> dict[str, list[Any]]:
    """Returns the revision and its reason for each function that has one. The others are at 1.

    The code of textmix's own steps is no part of a fingerprint. One whose results have changed says
    so with `textmix_revision = (2, "reason")`.
    """
    revisions = {}
    for function in call_graph.functions(steps_before_mark(task)):
        if revision := getattr(function, "textmix_revision", None):
            revisions[function.__name__] = list(revision)
    if stored_ids.asks_for_eos_in_rows(task, task._cache_index or 0):
        revisions["append_eos"] = [2, stored_ids.NO_EOS_IN_ROWS]
    return dict(sorted(revisions.items()))


def of_steps(task: TaskDefinition) -> dict[str, Any]:
    """Returns the fingerprints of the steps before the cache, and of the output features."""
    steps = task.preprocessors[: task._cache_index]
    step_digests = [[function_name(step), _step_digest(task, step)] for step in steps]
    if providers.is_overridden(task, "preprocess_precache"):
        step_digests.append(["preprocess_precache", method_digest(task, "preprocess_precache")])
    features = task.output_features
    mark = None if task._cache_index is None else task.preprocessors[task._cache_index]
    keep = getattr(mark, "keep", None)
    return {
        "revisions": _revisions(task),
        "id_field": task.id_field,
        "keep": None if keep is None else list(keep),
        "rules": fingerprints.current_rules(),
        "version": task.version,
        "steps": step_digests,
        "vocabularies": {key: fingerprints.digest(f.vocabulary) for key, f in features.items()},
        "features": {
            key: [f.add_eos, dtype_of(f).name, f.aligned_with, *["add_bos"] * bool(f.add_bos)]
            for key, f in features.items()
        },
    }


@contextlib.contextmanager
def rules_of(stored: Mapping[str, Any], task: TaskDefinition) -> Iterator[None]:
    """Makes digests by the rules of a stored `of_steps`. Warns if those rules miss a value."""
    latest = (
        None if (rules := stored.get("rules", 1)) >= fingerprints.LATEST_RULES else of_steps(task)
    )
    with fingerprints.using_rules(min(rules, fingerprints.LATEST_RULES)):
        if latest and changed_steps(latest, of_steps(task)):
            _warn_of_unchecked_values(task.name)
        yield


@functools.cache
def _warn_of_unchecked_values(name: str) -> None:
    logging.warning(
        "Task %r: an earlier textmix made its cache, and did not record all the values that its "
        "steps or vocabularies use. If one has changed since, the cache is stale. To be sure, give "
        "the task a new `version` and cache it again.",
        name,
    )


def changed_steps(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Says how two results of `of_steps` differ."""
    changes = []
    if old.get("version") != new.get("version"):
        changes.append(f"the version was {old.get('version')!r} and is now {new.get('version')!r}")
    if len(old["steps"]) != len(new["steps"]):
        names = [[name for name, _ in each["steps"]] for each in (old, new)]
        changes.append(f"the preprocessors were {names[0]} and are now {names[1]}")
    else:
        pairs = zip(old["steps"], new["steps"], strict=True)
        changes += [f"the preprocessor {b[0]!r} changed" for a, b in pairs if a[1] != b[1]]
    for name, (revision, reason) in new["revisions"].items():
        if old.get("revisions", {}).get(name, [1])[0] < revision:
            changes.append(
                f"the step {name!r} gives other examples than it did: {reason.rstrip('.')}"
            )
    if old.get("keep") != new["keep"]:
        changes.append(f"the fields to keep were {old.get('keep')} and are now {new['keep']}")
    if old.get("id_field", new["id_field"]) != new["id_field"]:
        changes.append(f"the id_field was {old['id_field']!r} and is now {new['id_field']!r}")
    for key in sorted({*old["features"], *new["features"]}):
        if old["features"].get(key) != new["features"].get(key):
            changes.append(f"the output feature {key!r} changed")
        elif old["vocabularies"][key] != new["vocabularies"][key]:
            changes.append(f"the vocabulary of {key!r} changed")
    return changes
