"""Tells a schema what a task's output features say about padding, alignment and rank."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from textmix import tfdata
from textmix.core import dtypes, specs
from textmix.core.dtypes import dtype_of
from textmix.core.lazy import tf
from textmix.core.steps import PaddingSpec, Schema, Step
from textmix.vocabularies.feature import Feature

Features = Mapping[str, Feature]


def role_of(feature: Feature) -> PaddingSpec:
    if feature.aligned_with:
        return PaddingSpec(0, False, feature.aligned_with)
    pad_id = feature.vocabulary.pad_id
    eos_id = feature.vocabulary.eos_id
    strips = pad_id is not None and pad_id != eos_id
    bos_id = getattr(feature.vocabulary, "bos_id", None)
    return PaddingSpec(pad_id or 0, strips, None, bos_id, eos_id if feature.add_eos else None)


def is_loss_mask(key: str) -> bool:
    return key.endswith("loss_mask")


def loss_masks(schema: Schema, key: str) -> list[str]:
    """Returns the loss masks that are aligned with a feature."""
    return list(filter(is_loss_mask, schema.followers(key)))


def with_roles(schema: Schema, features: Features) -> Schema:
    is_token_file = any(role.may_be_ended for role in schema.roles.values())
    roles = dict(schema.roles)
    for key, feature in features.items():
        roles[key] = dataclasses.replace(role_of(feature), may_be_ended=is_token_file)
    return Schema(schema.spec, roles)


def never_stripped(schema: Schema) -> Schema:
    """Returns the schema in which a pad id at the end of an example is an ordinary token."""
    kept = {key: dataclasses.replace(role, strips=False) for key, role in schema.roles.items()}
    return Schema(schema.spec, kept)


def settle_ranks(schema: Schema, features: Features) -> list[Step]:
    """Returns a step that gives features of unknown rank, as from `tf.py_function`, their rank."""
    shapes = {}
    for key, spec in schema.features("A task").items():
        if key in features and specs.is_dense(spec) and spec.rank is None:
            untokenized = spec.dtype == dtypes.string != dtype_of(features[key])
            shapes[key] = [None] * (features[key].rank - untokenized)

    def check_rank(example: dict[str, Any]) -> dict[str, Any]:
        return example | {key: tf.ensure_shape(example[key], shapes[key]) for key in shapes}

    return [tfdata.mapping.map_step(check_rank, schema)] if shapes else []


def prepared(schema: Schema, features: Features) -> tuple[list[Step], Schema]:
    """Returns the steps that must precede one that works on output features, and the schema."""
    steps = settle_ranks(with_roles(schema, features), features)
    return steps, steps[-1].schema if steps else with_roles(schema, features)
