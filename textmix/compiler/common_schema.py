"""Gives the members of a mixture the same features, or says why they cannot have them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from textmix.converters import fitting
from textmix.core import columns, specs
from textmix.core.blocks import Block
from textmix.core.dtypes import DType, dtype_of
from textmix.core.errors import TextmixError
from textmix.core.steps import Schema, Step, select
from textmix.definitions import Provider
from textmix.preprocessors import roles


def selection(schema: Schema, keys: Collection[str]) -> list[Step]:
    """Returns the step that keeps only these features, if there are others."""
    kept = [key for key in schema.features("A mixture") if key in keys]
    return [select(schema, kept)] if len(kept) < len(schema.spec) else []


def check_compatible(members: Sequence[Provider]) -> None:
    first_with: dict[str, Provider] = {}
    for member in members:
        for key, feature in member.output_features.items():
            first = first_with.setdefault(key, member)
            for field in ("dtype", "rank", "aligned_with", "vocabulary"):
                own = vars(feature)[field]
                other = vars(first.output_features[key])[field]
                if own is not other and own != other:
                    raise TextmixError(
                        f"{key!r} has another {field} in {member.name!r} than in {first.name!r}: "
                        f"{own!r} and {other!r}. Give the tasks the same Feature."
                    )


def _full_mask(schema: Schema, key: str, leader: str, dtype: DType) -> Step:
    """Returns the step that gives a task with no loss mask one of all ones."""

    def run(block: Block) -> Block:
        lengths = columns.lengths(block[leader])
        ones = columns.rows(np.ones(lengths.sum(), dtype.numpy), lengths)
        return block.with_features(block.features | {key: ones})

    return Step("mask", schema.with_spec(schema.spec | {key: specs.dense([None], dtype)}), run)


def _common_spec(key: str, schemas: Mapping[str, Schema]) -> Any:
    first = next(name for name, schema in schemas.items() if key in schema.spec)
    common = schemas[first].spec[key]
    for name, schema in schemas.items():
        if key not in schema.spec:
            raise TextmixError(f"{first!r} gives {key!r}, but {name!r} does not. Give it to both.")
        widened = specs.common(common, schema.spec[key])
        if widened is None:
            raise TextmixError(
                f"{key!r} is {common} in {first!r}, but {schema.spec[key]} in {name!r}."
            )
        common = widened
    return common


def agree(
    given: Mapping[str, Schema], features: roles.Features, keep: Collection[str]
) -> tuple[Schema, dict[str, list[Step]]]:
    """Returns the schema of a mixture's examples, and the steps that bring each member to it.

    Args:
      given: Each member's own schema.
      features: The mixture's output features.
      keep: The features that are wanted, with those.
    """
    schemas = dict(given)
    steps: dict[str, list[Step]] = {name: [] for name in given}

    def add(name: str, *added: Step) -> None:
        for step in added:
            steps[name].append(step)
            schemas[name] = step.schema

    for name in given:
        add(name, *selection(schemas[name], keep))

    keys = sorted({key for schema in schemas.values() for key in schema.spec})
    for mask in (key for key in keys if key in features and roles.is_loss_mask(key)):
        leader = features[mask].aligned_with
        for name in given:
            if leader and mask not in schemas[name].spec and leader in schemas[name].spec:
                add(name, _full_mask(schemas[name], mask, leader, dtype_of(features[mask])))

    # Where one task keeps its pad ids, packing strips none, so the others strip their own.
    all_roles = [pair for schema in schemas.values() for pair in schema.roles.items()]
    unstripped = {key for key, role in all_roles if not role.strips}
    for name in given:
        own_roles = schemas[name].roles
        stripped = [key for key in unstripped & own_roles.keys() if own_roles[key].strips]
        if stripped := sorted(key for key in stripped if key in schemas[name].spec):
            add(name, fitting.strip_step(schemas[name], stripped))

    common_roles = {key: role for schema in schemas.values() for key, role in schema.roles.items()}
    return Schema({key: _common_spec(key, schemas) for key in keys}, common_roles), steps
