"""From a task or mixture, and a converter, to the engine of their rows."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from textmix.compiler import default_bos
from textmix.compiler.tasks import Outputs, Trimming
from textmix.compiler.trees import Compiler, MixtureTree
from textmix.converters import stages
from textmix.converters.base import FeatureConverter, is_ready, marked
from textmix.converters.causal import CausalLMFeatureConverter
from textmix.converters.decoder import DecoderFeatureConverter, LMFeatureConverter
from textmix.converters.padding import PadTransform
from textmix.converters.rows import RowConverter, overrides
from textmix.converters.stages import RowTransform
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.core.shards import ShardInfo
from textmix.core.steps import Step, StreamTransform, Transform
from textmix.definitions import MixtureDefinition, Provider, tasks_of
from textmix.engine.engine import Engine
from textmix.engine.layouts import RowLayout
from textmix.engine.leaves import PlanLeaf
from textmix.migrations import nested_states
from textmix.preprocessors import roles
from textmix.readers.plans import Plan
from textmix.readers.reader import SpareToken
from textmix.schedule import options
from textmix.schedule.options import Packing, truncates
from textmix.tfdata import extending


def is_split_by_default(task: Provider) -> bool:
    """Returns whether a task has one token feature and no loss mask, as plain documents do."""
    leaders = [feature for feature in task.output_features.values() if not feature.aligned_with]
    is_masked = any(map(roles.is_loss_mask, task.output_features))
    return len(leaders) == 1 and leaders[0].rank == 1 and not is_masked


def _takes_tokens_as_given(converter: FeatureConverter) -> bool:
    """Returns whether a converter packs a task's tokens before it changes them."""
    if is_ready(converter):
        return True
    methods = ("__call__", "_convert", "_convert_features", "_pack_or_pad")
    is_own = any(overrides(converter, method) for method in methods)
    return isinstance(converter, RowConverter) and not is_own


def splits_by_default(
    provider: Provider, lengths: Mapping[str, Any] | None, converter: FeatureConverter | None
) -> bool:
    """Returns whether rows will split the examples of some tasks, though nobody has said so."""
    if converter and not (converter.pack and _takes_tokens_as_given(converter)):
        return False
    packing = _packing_of(converter)
    if packing.overflow is not None or packing.strategy == "concat":
        return False

    features = provider.output_features
    packed = [key for key in lengths or () if key in features]
    leaders = [key for key in packed if not features[key].aligned_with]
    return len(leaders) == 1 and any(map(is_split_by_default, tasks_of(provider)))


def _packing_of(converter: FeatureConverter | None) -> Packing:
    return getattr(converter, "_packing", None) or Packing()


def _kept_features(provider: Provider, converter: FeatureConverter | None) -> Sequence[str] | None:
    """Returns the features that are wanted beside the output features. None wants all."""
    if converter is None:
        return ()
    if is_ready(converter) and isinstance(converter, RowConverter):
        return [*converter.TASK_FEATURES, *converter._passthrough_features]
    if isinstance(provider, MixtureDefinition):
        return list(getattr(converter, "_passthrough_features", ()))
    return None


def _packed_outputs(
    tree: MixtureTree, lengths: Mapping[str, int], packing: Packing
) -> list[Transform]:
    features = {k: f for k, f in tree.provider.output_features.items() if k in tree.schema.spec}
    lacking = [key for key in features if key not in lengths and not features[key].aligned_with]
    if lacking:
        raise TextmixError(f"Batches have fixed shapes, so sequence_length must name {lacking}.")
    own_lengths = {key: length for key, length in lengths.items() if key in features}
    return stages.pack_steps(tree.schema, own_lengths, packing)


def _taken_apart(
    tree: MixtureTree, transforms: Sequence[Any], drops_lossless: bool
) -> Engine | None:
    """Returns the engine whose rows are those of a converter's one stage, if it has no other."""
    at = [
        index
        for index, transform in enumerate(transforms)
        if isinstance(transform, StreamTransform)
    ]
    may_multiply = any(isinstance(each, Step) and each.python for each in transforms)
    if len(at) > 1 or may_multiply:
        return None
    if not at:
        schema = transforms[-1].schema if transforms else tree.schema
        return tree.engine(RowLayout(schema), transforms)

    stage = transforms[at[0]]
    if isinstance(stage, RowTransform):
        layout = stage.layout
    elif isinstance(stage, PadTransform):
        layout = RowLayout(stage.schema, stage.room)
    else:
        return None
    return tree.engine(layout, transforms[: at[0]], transforms[at[0] + 1 :], drops_lossless)


def _with_spare_token(engine: Engine, converter: FeatureConverter | None) -> Engine:
    """Has a stored row of 2,049 ids fill one row of 2,048, where packing would split it."""
    packing = engine.layout.packing
    if not (packing and options.splits(packing) and len(engine.layout.room) == 1):
        return engine
    if isinstance(converter, CausalLMFeatureConverter):
        spare_token = SpareToken.CUT
    elif isinstance(converter, LMFeatureConverter | DecoderFeatureConverter):
        spare_token = SpareToken.AS_INPUT
    else:
        return engine
    return dataclasses.replace(engine, fit=dataclasses.replace(engine.fit, spare_token=spare_token))


def _through_converter(
    compiler: Compiler,
    tree: MixtureTree,
    outputs: Outputs,
    convert: Callable[[tf.data.Dataset], tf.data.Dataset],
) -> Engine:
    """Returns the engine whose one leaf gives the rows of a converter that needs a dataset."""
    provider = tree.provider

    def plan(lane: ShardInfo) -> Plan:
        examples = compiler.for_lane(lane).examples(provider, outputs).sealed()
        examples = dataclasses.replace(examples, start=nested_states.unnumbering(examples.start))
        return extending.apply_dataset_fn(examples, convert)

    leaf = PlanLeaf(provider.name, provider.name, plan, compiler.arguments.shard)
    first = leaf.examples(compiler.arguments.shard)
    leaf.is_finite = not first.endless
    leaf.holds_schedule = first.locate is None

    engine = Engine.of_one_leaf(leaf, RowLayout(leaf.schema))
    untraceable = "a converter's own tf.data code"
    return dataclasses.replace(engine, label=tree.label, untraceable=untraceable)


def engine_of(
    compiler: Compiler,
    provider: Provider,
    converter: FeatureConverter | None,
    settles: bool = True,
    trimming: Trimming = Trimming.ALL,
    bos_id: int | None = None,
) -> Engine:
    """Returns the engine of a provider's model features, or else of its own features, packed.

    Args:
      compiler: Has the other arguments of `get_dataset`.
      provider, converter: As for `get_dataset`.
      settles: Whether the task and its vocabulary settle `overflow` and `bos_id`, where those are
        not stated. Otherwise they are SeqIO's: "truncate" and 0.
      trimming: What cuts the examples that rows neither split nor drop.
      bos_id: The default that a run has settled on, which no edit of its mixture may change.
    """
    if not isinstance(converter, FeatureConverter | None):
        raise TextmixError(
            "feature_converter must be a converter, such as textmix.LMFeatureConverter(), not "
            f"{converter!r}."
        )

    packing = _packing_of(converter)
    lengths: Any = compiler.arguments.sequence_length
    trimming = trimming if truncates(packing) else Trimming.NONE
    since_format = compiler.arguments.since_format
    opening = default_bos.opening_features(converter, lengths, since_format) if settles else ()
    outputs = Outputs(lengths, _kept_features(provider, converter), trimming, opening)

    splits = settles and splits_by_default(provider, lengths, converter)
    if splits:  # The other tasks trim their examples themselves, so none of theirs is split.
        packing = dataclasses.replace(packing, overflow="split")
    if bos_id is None:
        bos_id = default_bos.decoder_bos_id(provider, since_format)
    if settles and converter:
        converter = copy.copy(converter)
        if splits:
            converter._packing = packing
        if getattr(converter, "_bos_id", 0) is None:
            converter._bos_id = bos_id

    def gives_whole(task: Provider) -> bool:
        return splits and is_split_by_default(task)

    tree = MixtureTree(compiler, provider, outputs, gives_whole)
    try:
        if converter is None:
            transforms: Any = _packed_outputs(tree, lengths or {}, packing)
        else:
            convert = marked(lambda dataset: converter(dataset, lengths), converter)
            transforms = extending.record(convert, tree.schema)
        engine = None if transforms is None else _taken_apart(tree, transforms, settles)
        if engine is None:
            return _through_converter(compiler, tree, outputs, convert)
        return _with_spare_token(engine, converter) if settles else engine
    except TextmixError as error:
        raise TextmixError(tree.label + str(error).removeprefix(tree.label)) from error
