"""Checks that a task's examples are what its output features say."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from absl import logging

from textmix.core import columns, dtypes, providers, specs, trimming
from textmix.core.blocks import Block
from textmix.core.dtypes import dtype_of
from textmix.core.errors import TextmixError, choices
from textmix.core.functions import is_defined_in, unbound_parameters, unwrapped
from textmix.core.projection import FieldUse
from textmix.core.spans import Spans
from textmix.core.steps import Step
from textmix.definitions import MixtureDefinition, Provider, TaskDefinition
from textmix.preprocessors import bos, eos, fields
from textmix.preprocessors.pipeline import Pipeline
from textmix.preprocessors.roles import Features
from textmix.vocabularies.feature import Feature


def check_features(features: Any) -> None:
    if not isinstance(features, Mapping) or not all(
        isinstance(feature, Feature) for feature in features.values()
    ):
        raise TextmixError(
            "output_features must be a dict such as {'targets': textmix.Feature(vocabulary)}, "
            f"not {features!r}."
        )
    leaders = [key for key, feature in features.items() if not feature.aligned_with]
    for key, feature in features.items():
        if feature.aligned_with not in (None, *leaders):
            hint = choices(feature.aligned_with, leaders, "features that it can follow")
            raise TextmixError(f"{key!r} is aligned with {feature.aligned_with!r}. {hint}")


def _may_read_any_length(provider: Provider) -> bool:
    """Returns whether a user's code or a converter is given the lengths."""
    if isinstance(provider, MixtureDefinition):
        return any(map(_may_read_any_length, provider.tasks))
    if not isinstance(provider, TaskDefinition):
        return False
    steps = [s for s in provider.preprocessors if "sequence_length" in unbound_parameters(s)]
    return providers.is_overridden(provider, "preprocess_postcache") or any(
        step is fields.apply_feature_converter or not is_defined_in(step, "textmix")
        for step in map(unwrapped, steps)
    )


def check_lengths(provider: Provider, lengths: trimming.Lengths | None) -> None:
    """Refuses a mistyped name. It may be spare if each feature has a length or a step reads it."""
    features = provider.output_features
    lacking = any(k not in (lengths or {}) and not f.aligned_with for k, f in features.items())
    for key, length in (lengths or {}).items():
        if key in features:
            trimming.limits_of(key, length)
        elif lacking and not _may_read_any_length(provider):
            hint = choices(key, features, "output features")
            raise TextmixError(f"sequence_length names {key!r}, which is no feature. {hint}")


def check_outputs(pipeline: Pipeline, features: Features) -> None:
    given = pipeline.schema.spec
    for key, feature in features.items():
        maker = f"step {pipeline.makers[key]!r}" if key in pipeline.makers else "the source"
        if key not in given:
            if feature.required:
                cause = f"{maker} dropped it" if key in pipeline.makers else "no step makes it"
                hint = choices(key, given, "features after the last step")
                raise TextmixError(f"the output feature {key!r} is missing: {cause}. {hint}")
            continue
        spec = given[key]
        if not isinstance(spec, specs.TensorSpec):
            raise TextmixError(f"{key!r} must be one tensor, but {maker} gives {spec}.")
        if spec.dtype != dtype_of(feature) or spec.rank != feature.rank:
            remedy = (
                "Add textmix.preprocessors.tokenize after it."
                if spec.dtype == dtypes.string != dtype_of(feature)
                else "Change that step, or the Feature's dtype and rank."
            )
            raise TextmixError(
                f"{key!r} must be {dtype_of(feature).name} of rank {feature.rank}, but {maker} "
                f"gives {spec.dtype.name} of rank {spec.rank}. {remedy}"
            )


def check_bos(pipeline: Pipeline, features: Features) -> list[Step]:
    """Returns a step that warns of examples without their BOS, if no step prepends it."""
    keys = bos.started_features(pipeline.schema, features)
    if not keys or any(step.name == bos.PREPEND_BOS for step in pipeline.transforms):
        return []

    def run(block: Block) -> Block:
        for key in keys:
            if bos.is_lacking(block[key], features[key].vocabulary.bos_id).all():
                logging.log_first_n(logging.WARNING, message, 1, pipeline.label, key)
        return block

    message = "%s%r has add_bos=True, but lacks BOS. Add preprocessors.append_eos_after_trim."
    return [Step("check BOS", pipeline.schema, run, graph=_same)]


def lacks_eos(block: Block, key: str, ending: eos.Ending) -> bool:
    """Returns whether most of a feature's sequences end in another token."""
    filled = int(np.count_nonzero(columns.lengths(block[key])))
    return 2 * int(np.count_nonzero(ending.found_in(block[key]))) < filled


def eos_warning(pipeline: Pipeline, features: Features, warns: bool) -> list[Step]:
    """Returns a step that warns once if the data lacks EOS, which a user's step may have added."""
    if any(step.name == eos.APPEND_EOS for step in pipeline.transforms):
        return []
    ids: dict[str, Any] = {
        key: features[key].vocabulary.eos_id
        for key in eos.ended_features(pipeline.schema, features)
        if features[key].rank == 1 and dtype_of(features[key]).is_integer
    }
    endings = {
        key: eos.Ending.of(pipeline.schema, key, features[key]) or eos.Ending(eos_id, [])
        for key, eos_id in ids.items()
        if eos_id is not None
    }
    calls = itertools.count(0 if warns else 1)

    def warn(keys: list[str]) -> None:
        if keys:
            logging.warning(
                "%s%s has add_eos=True, but no step appends EOS. %s",
                pipeline.label,
                " and ".join(map(repr, keys)),
                eos.REMEDY,
            )

    def run(block: Block) -> Block:
        if next(calls) == 0:
            warn([key for key in ids if key not in endings or lacks_eos(block, key, endings[key])])
        return block

    def on_spans(spans: Spans) -> Spans:
        if next(calls) == 0:
            ended = [key for key in endings if spans[key].ends_with(ids[key]).mean() >= 0.5]
            warn([key for key in ids if key not in ended])
        return spans

    if not ids:
        return []
    use = FieldUse(ids)
    return [Step("check EOS", pipeline.schema, run, graph=_same, use=use, on_spans=on_spans)]


def _same(dataset: Any) -> Any:
    return dataset
