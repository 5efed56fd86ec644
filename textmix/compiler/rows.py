"""From a task or mixture, and a converter, to the recipe of their rows."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from textmix import migrations
from textmix.compiler import members, provider_plan
from textmix.compiler.members import Members, Orders
from textmix.converters import stages
from textmix.converters.base import FeatureConverter, is_ready, marked
from textmix.converters.padding import PadTransform
from textmix.converters.rows import RowConverter, overrides
from textmix.converters.stages import RowTransform
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.core.steps import Step, StreamTransform, Transform
from textmix.engine.engine import Feed, Purpose, Recipe
from textmix.engine.layouts import RowLayout
from textmix.preprocessors import roles
from textmix.readers.exclusions import Exclusions
from textmix.readers.plans import Plan
from textmix.readers.reader import Fit
from textmix.readers.requests import ReadRequest
from textmix.readers.streamed import StreamedReader
from textmix.schedule.options import Packing, truncates
from textmix.schedule.tree import Node
from textmix.tfdata import extending


def default_bos_id(provider: Any) -> int:
    """Returns the BOS of the targets' vocabulary, else its pad id, else its EOS."""
    feature = provider.output_features.get("targets")
    names = ("bos_id", "pad_id", "eos_id")
    ids = [getattr(feature.vocabulary, name, None) for name in names] if feature else []
    return next((int(token) for token in ids if token is not None and token >= 0), 0)


def is_split_by_default(task: Any) -> bool:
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


def splits_by_default(provider: Any, request: ReadRequest, converter: Any) -> bool:
    """Returns whether rows will split the examples of some tasks, though nobody has said so."""
    if converter and not (converter.pack and _takes_tokens_as_given(converter)):
        return False
    packing = _packing_of(converter)
    if packing.overflow is not None or packing.strategy == "concat":
        return False

    features = provider.output_features
    packed = [key for key in request.sequence_length or () if key in features]
    leaders = [key for key in packed if not features[key].aligned_with]
    return len(leaders) == 1 and any(map(is_split_by_default, members.tasks_of(provider)))


def _packing_of(converter: Any) -> Packing:
    return getattr(converter, "_packing", None) or Packing()


def _kept_features(provider: Any, converter: Any) -> Any:
    """Returns the features that are wanted beside the output features. None wants all."""
    if converter is None:
        return ()
    if is_ready(converter) and isinstance(converter, RowConverter):
        return [*converter.TASK_FEATURES, *converter._passthrough_features]
    if members.is_mixture(provider):
        return list(getattr(converter, "_passthrough_features", ()))
    return None


def _packed_outputs(tree: Members, lengths: Mapping[str, int], packing: Packing) -> list[Transform]:
    features = {k: f for k, f in tree.provider.output_features.items() if k in tree.schema.spec}
    lacking = [key for key in features if key not in lengths and not features[key].aligned_with]
    if lacking:
        raise TextmixError(f"Batches have fixed shapes, so sequence_length must name {lacking}.")
    own_lengths = {key: length for key, length in lengths.items() if key in features}
    return stages.pack_steps(tree.schema, own_lengths, packing)


def _taken_apart(tree: Members, transforms: Sequence[Any], drops_lossless: bool) -> Recipe | None:
    """Returns the recipe whose rows are those of a converter's one stage, if it has no other."""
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
        return tree.recipe(RowLayout(schema), transforms)

    stage = transforms[at[0]]
    if isinstance(stage, RowTransform):
        layout = stage.layout
    elif isinstance(stage, PadTransform):
        layout = RowLayout(stage.schema, stage.room)
    else:
        return None
    return tree.recipe(layout, transforms[: at[0]], transforms[at[0] + 1 :], drops_lossless)


def _through_converter(tree: Members, request: ReadRequest, convert: Any) -> Recipe:
    """Returns the recipe whose one feed gives the rows of a converter that needs a dataset."""
    provider = tree.provider

    @functools.cache
    def plan(shard: ShardInfo) -> Plan:
        examples = provider_plan.plan_for(provider, dataclasses.replace(request, shard=shard))
        examples = provider_plan.sealed(examples)
        examples = dataclasses.replace(examples, start=migrations.unnumbering(examples.start))
        return extending.apply_dataset_fn(examples, convert)

    def reader(shard: ShardInfo, purpose: Purpose) -> StreamedReader:
        return StreamedReader(functools.partial(plan, shard), (), Fit())

    first = plan(request.shard)
    is_finite = not first.endless
    return Recipe(
        Node.of_one_task(provider.name),
        [Feed(provider.name, 0, reader, is_finite=is_finite, holds_schedule=first.locate is None)],
        RowLayout(first.schema),
        tasks=(provider.name,),
        label=tree.label,
        untraceable="a converter's own tf.data code",
        nondeterminism=first.nondeterminism,
        fingerprints=first.fingerprints,
    )


def recipe_of(
    provider: Any,
    request: ReadRequest,
    converter: FeatureConverter | None,
    settles: bool = True,
    orders: Orders | None = None,
    steered: Mapping[Any, float] | None = None,
    exclusions: Mapping[str, Exclusions] | None = None,
) -> Recipe:
    """Returns the recipe of a provider's model features, or else of its own features, packed.

    Args:
      provider, request, converter: As for `get_dataset`.
      settles: Whether the task and its vocabulary settle `overflow` and `bos_id`, where those are
        not stated. Otherwise they are SeqIO's: "truncate" and 0.
      orders, steered, exclusions: As for `Members`.
    """
    if not isinstance(converter, FeatureConverter | None):
        raise TextmixError(
            "feature_converter must be a converter, such as textmix.LMFeatureConverter(), not "
            f"{converter!r}."
        )

    packing = _packing_of(converter)
    request = request.wanting(keep=_kept_features(provider, converter))
    if not truncates(packing):
        request = request.wanting(trims=False, keep_overlong=True)

    splits = settles and splits_by_default(provider, request, converter)
    if splits:  # The other tasks trim their examples themselves, so none of theirs is split.
        packing = dataclasses.replace(packing, overflow="split")
    if settles and converter:
        converter = copy.copy(converter)
        if splits:
            converter._packing = packing
        if getattr(converter, "_bos_id", 0) is None:
            converter._bos_id = default_bos_id(provider)

    def gives_whole(task: Any) -> bool:
        return splits and is_split_by_default(task)

    tree = Members(provider, request, gives_whole, orders, steered, exclusions)
    lengths: Any = request.sequence_length
    try:
        if converter is None:
            transforms: Any = _packed_outputs(tree, lengths or {}, packing)
        else:
            convert = marked(lambda dataset: converter(dataset, lengths), converter)
            transforms = extending.record(convert, tree.schema)
        recipe = None if transforms is None else _taken_apart(tree, transforms, settles)
        return recipe or _through_converter(tree, request, convert)
    except TextmixError as error:
        raise TextmixError(tree.label + str(error).removeprefix(tree.label)) from error
