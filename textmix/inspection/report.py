"""Builds the report on a task or mixture, as plain JSON data. See docs/inspecting.md."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tqdm

from textmix.cache.read import splits as cached
from textmix.compiler import arguments, checks, rows
from textmix.compiler.arguments import DatasetArguments
from textmix.compiler.resources import HostResources
from textmix.compiler.tasks import Outputs, Trimming
from textmix.compiler.trees import Compiler
from textmix.converters.decoder import LMFeatureConverter
from textmix.converters.naming import converter_named, packing_named
from textmix.core import providers
from textmix.core.dtypes import dtype_of
from textmix.core.errors import TextmixError
from textmix.definitions import Provider, TaskDefinition, caps_of, tasks_of
from textmix.inspection import drawing, findings, lengths
from textmix.inspection.forecasts import Forecast, mixes_itself
from textmix.inspection.lengths import ratio
from textmix.inspection.measuring import Measured, may_shuffle, measure
from textmix.order import dealing
from textmix.schedule.options import Packing, truncates

DEFAULT_LENGTH = 512
_SIDES = {
    "enc_dec": [["inputs"], ["targets"]],
    "lm": [["targets"]],
    "prefix_lm": [["inputs", "targets"]],
}


def _limits(provider: Provider, given: Mapping[str, int] | None) -> dict[str, int]:
    features = provider.output_features
    keys = [key for key, each in features.items() if each.rank and not each.aligned_with]
    if not keys:
        raise TextmixError(f"{provider.name!r} has no output feature that is a sequence.")
    if given is None:
        return dict.fromkeys(keys, DEFAULT_LENGTH)
    checks.check_lengths(provider, given)
    if lacking := [key for key in keys if key not in given]:
        raise TextmixError(f"Rows have fixed shapes, so --sequence_length must name {lacking}.")
    return {key: given[key] for key in keys}


def _converter(name: str, provider: Provider, keys: Sequence[str]) -> str:
    """Settles `auto`, which is `none` for features that no ready converter takes."""
    if name != "auto":
        return name
    features = [provider.output_features[key] for key in keys]
    if any(each.rank != 1 or dtype_of(each).name != "int32" for each in features):
        return "none"
    return {("inputs", "targets"): "enc_dec", ("targets",): "lm"}.get(tuple(sorted(keys)), "none")


def _notes(
    provider: Provider, left_out: list[str], tasks: list[Measured], split: str
) -> Iterator[str]:
    def some(names: list[str]) -> str:
        return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")

    if left_out:
        yield f"Left out, for lack of the split {split!r}: {some(left_out)}."
    if unknown := [task.name for task in tasks if task.examples is None]:
        yield (
            f"Only a whole pass could count the examples of {some(unknown)}. Cache the task and "
            "pass --use_cached, or raise --sample_size."
        )
    if mixes_itself(provider):
        yield "This mixture mixes in a way of its own. The figures assume its tasks and rates."


def _task(task: Measured, limits: Mapping[str, int]) -> dict[str, Any]:
    features = {
        key: summary | {"eos": tokens.eos}
        for key, tokens in task.features.items()
        if (summary := lengths.summary([(tokens, 1.0)], limits[key]))
    }
    cut = task.discarded + sum(each.cut for each in task.features.values())
    unknown = [each.unknown for each in task.features.values() if each.unknown is not None]
    return {
        "name": task.name,
        "sampled": not task.whole,
        "sample_size": task.count,
        "examples": None if task.examples is None else round(task.examples),
        "mean_tokens": task.mean_tokens,
        "tokens_cut": ratio(cut, cut + task.tokens),
        "unknown": ratio(sum(unknown), task.tokens) if unknown else None,
        "dropped": task.dropped,
        "malformed": task.malformed,
        "without_loss": ratio(task.without_loss, task.count),
        "features": features,
        "steps": task.steps,
    }


def _measured(
    compiler: Compiler, provider: Provider, tasks: Sequence[Provider], packing: Packing, size: int
) -> list[Measured]:
    """Measures each task, trimmed only if the run trims it."""
    limits = compiler.arguments.sequence_length
    splits = rows.splits_by_default(provider, limits, LMFeatureConverter(pack=packing))

    measured = []
    for task in tqdm.tqdm(tasks, "Sampling", unit=" tasks", delay=2, leave=False, disable=None):
        is_whole = not truncates(packing) or (splits and rows.is_split_by_default(task))
        outputs = Outputs(limits, trimming=Trimming.NONE if is_whole else Trimming.ALL)
        measured.append(measure(compiler, task, outputs, 1 / len(tasks), size))
    return measured


def _sides(converter: str, keys: Sequence[str]) -> list[list[str]]:
    """Returns the features of each part of a row. `prefix_lm` joins two in one part."""
    if converter == "causal_lm":
        converter = "prefix_lm" if "inputs" in keys else "lm"
    return _SIDES.get(converter) or [[key] for key in keys]


def _file_concerns(task: Provider, given: DatasetArguments, lanes: int) -> dict[str, str]:
    if given.use_cached or not isinstance(task, TaskDefinition):
        return {}
    listing = task.source._listing(given.split)
    return dict(dealing.concerns(listing.table, lanes)) if listing else {}


def _features(
    tasks: Sequence[Measured], shares: Sequence[float], limits: Mapping[str, int]
) -> dict[str, Any]:
    """Sums up each feature over the mixture."""
    features = {}
    for key, limit in limits.items():
        samples = [
            (task.features[key], share)
            for task, share in zip(tasks, shares, strict=True)
            if key in task.features
        ]
        if summary := lengths.summary(samples, limit):
            features[key] = summary
    return features


def inspect(
    name: Provider | str,
    split: str = "train",
    *,
    sequence_length: Mapping[str, int] | None = None,
    feature_converter: str = "auto",
    batch_size: int = 32,
    steps: int | None = None,
    sample_size: int | None = None,
    seed: int = 0,
    use_cached: bool = False,
    lanes: int = 1,
    packing: str | None = None,
    overflow: str | None = None,
    bos_id: int | None = None,
) -> dict[str, Any]:
    """Returns the report. The arguments are the flags of `textmix inspect`."""
    provider = providers.find(name)
    limits = _limits(provider, sequence_length)
    given = arguments.checked(split, limits, seed=seed, use_cached=use_cached)
    resources = HostResources(warns_of_eos=False)  # The report warns of it instead.
    every = tasks_of(provider)
    present = [task for task in every if cached.has_split(task, given.split, use_cached)]
    if not present:
        providers.check_split(provider, split)

    # Where the run would stop at a long example, the report counts them all.
    pack = packing_named(packing, "drop" if overflow == "error" else overflow)
    options = pack if isinstance(pack, Packing) else Packing()
    size = sample_size or int(np.clip(100_000 // len(present), 256, 4096))
    tasks = _measured(Compiler(given, resources), provider, present, options, size)

    keys = [key for key in limits if any(key in task.features for task in tasks)]
    converter_name = _converter(feature_converter, provider, keys)
    converter = converter_named(converter_name, keys, pack, bos_id)
    sides = _sides(converter_name, keys)
    real = dataclasses.replace(
        given,
        sequence_length={key: limits[key] for key in keys},
        shuffle=all(map(may_shuffle, present)),
    )
    compiler = Compiler(real, resources)
    forecast = Forecast(compiler, provider, converter, tasks, batch_size, lanes, steps)

    entries: list[dict[str, Any]] = [
        _task(measured, limits) | figures | {"lanes": _file_concerns(task, given, lanes)}
        for task, measured, figures in zip(present, tasks, forecast.tasks(), strict=True)
    ]
    features = _features(tasks, [entry["example_share"] for entry in entries], limits)
    entries.sort(key=lambda entry: -entry["example_share"])

    root = forecast.engine.root
    sampled = any(not task.whole for task in tasks)
    rates_change = bool(steps) and (len(root.stages) > 1 or bool(caps_of(provider)))

    def is_estimated(unit: str) -> bool:
        is_converted = sampled and forecast.units != {unit}
        return not forecast.is_exact and len(tasks) > 1 and (rates_change or is_converted)

    plan = compiler.plan(forecast.engine, batch_size=batch_size)
    left_out = [task.name for task in every if task not in present]
    return {
        "format_version": 1,
        "name": provider.name,
        "split": split,
        "sequence_length": real.sequence_length,
        "feature_converter": converter_name,
        "packing": options.strategy,
        "overflow": overflow or forecast.overflow,
        "batch_size": batch_size,
        "steps": steps,
        "use_cached": use_cached,
        "sample_size": sum(task.count for task in tasks),
        "sampled": sampled,
        "example_share_sampled": is_estimated("examples"),
        "token_share_sampled": is_estimated("tokens"),
        "rate_unit": root.unit,
        "stage_unit": "steps" if root.counts_steps else root.unit,
        "stages": list(root.stages),
        "run": forecast.run(),
        "steps_per_epoch": forecast.steps_per_epoch(),
        "tasks": entries,
        "features": features,
        "padding": forecast.padding(sides),
        "context": forecast.context(),
        "shuffle": forecast.shuffle(),
        "rows": drawing.some_rows(plan, sides, provider.output_features),
        "warnings": findings.warnings(entries, bool(steps), forecast.is_exact, root.unit),
        "notes": list(_notes(provider, left_out, tasks, split)),
    }
