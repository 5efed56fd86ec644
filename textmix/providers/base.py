"""What tasks and mixtures have in common, and the tables in which their names are kept."""

import abc
import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from textmix.core import code, columns, extending, fingerprints, seeds
from textmix.core.blocks import TASK, Block, Count
from textmix.core.errors import TextmixError, check_positive, choices
from textmix.core.plans import Plan, Step
from textmix.core.shards import WHOLE, ShardInfo
from textmix.preprocessors import roles
from textmix.sources.passes import Reading
from textmix.vocabularies.feature import Feature

TASKS: dict[str, Any] = {}
MIXTURES: dict[str, Any] = {}
_NAME_PART = re.compile(r"[\w.#+=@-]+")


@dataclasses.dataclass(frozen=True)
class SourceInfo:
    """Where a task or mixture was defined."""

    file_path: str | None = None
    line_number: int | None = None
    class_name: str | None = None


class DatasetProviderBase(abc.ABC):
    """Anything that the registries can hold."""

    name: str

    @property
    @abc.abstractmethod
    def output_features(self) -> Mapping[str, Feature]:
        """The features that each example has."""

    @property
    @abc.abstractmethod
    def splits(self) -> Sequence[str]:
        """The names of the splits."""

    @abc.abstractmethod
    def get_dataset(self, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        """Returns the examples. The arguments are those of `Task.get_dataset`."""

    @abc.abstractmethod
    def num_input_examples(self, split: str) -> int | None:
        """Returns the number of raw examples in a split."""


def check_name(name: object, kind: str) -> None:
    """Refuses a name that could not serve as a folder of a cache, where `:` starts a subfolder."""
    parts = name.split(":") if isinstance(name, str) else [""]
    if not all(_NAME_PART.fullmatch(p) and p.strip(".") and len(p.encode()) < 256 for p in parts):
        raise TextmixError(
            f"{name!r} cannot name a {kind}. Use letters, digits and _ . - # + = @, in parts of "
            "at most 255 bytes with ':' between them. No part may be only dots."
        )


def find(name: Any) -> Any:
    """Returns the registered task or mixture with a name. A provider stands for itself."""
    if isinstance(name, DatasetProviderBase):
        return name
    if not isinstance(name, str):
        raise TextmixError(f"Expected a Task, a Mixture or a name, not {name!r}.")
    if name in TASKS or name in MIXTURES:
        return TASKS[name] if name in TASKS else MIXTURES[name]
    hint = choices(name, [*TASKS, *MIXTURES], "registered names")
    raise TextmixError(
        f"No task or mixture is named {name!r}. {hint} Import the module that registers it."
    )


def check_split(provider: Any, split: str) -> None:
    if split not in provider.splits:
        hint = choices(split, provider.splits, "splits")
        raise TextmixError(f"{provider.name!r} has no split {split!r}. {hint}")


def request(
    split: str | None,
    sequence_length: Mapping[str, Any] | None,
    seed: int | None,
    shard_info: ShardInfo | None,
    num_epochs: int | None,
    **fields: Any,
) -> Reading:
    """Checks the arguments of a `get_dataset`."""
    if not isinstance(sequence_length, Mapping | None):
        raise TextmixError(
            f"sequence_length must be a dict, such as {{'targets': 512}}, not {sequence_length!r}."
        )
    if not isinstance(seed, int | np.integer | None):
        raise TextmixError(f"seed must be a whole number or None, not {seed!r}.")
    if not isinstance(shard_info, ShardInfo | None):
        raise TextmixError(f"shard_info must be a textmix.ShardInfo, not {shard_info!r}.")
    if not isinstance(split, str | None):
        raise TextmixError(f"split must be a name, such as 'train', not {split!r}.")
    if num_epochs is not None:
        check_positive("num_epochs", num_epochs)
    return Reading(
        str(split or "train"),
        seed=seeds.or_random(seed),
        shard=shard_info or WHOLE,
        sequence_length=sequence_length,
        epochs=num_epochs,
        **fields,
    )


def is_overridden(provider: object, method: str) -> bool:
    return not getattr(provider, method).__module__.startswith("textmix.providers")


def method_digest(provider: object, name: str) -> str:
    """Returns a digest of a subclass's method, and of the members of the instance that it names."""
    method, found = getattr(type(provider), name), {}
    waiting = [method]
    while waiting:
        for key in code.names_in(inspect.unwrap(waiting.pop()).__code__):
            member = inspect.getattr_static(provider, key, None)
            member = getattr(member, "fget", member)
            if key in found or (
                inspect.isfunction(member) and member.__module__.startswith("textmix.")
            ):
                continue
            found[key] = member
            waiting += [member] if inspect.isfunction(member) else []
    return fingerprints.digest([method, {k: v for k, v in found.items() if v is not None}])


def arguments(reading: Reading) -> dict[str, Any]:
    """Returns a reading as the arguments of `get_dataset`."""
    return {
        "sequence_length": reading.sequence_length,
        "split": reading.split,
        "use_cached": reading.use_cached,
        "shuffle": reading.shuffle,
        "seed": reading.seed % 2**31,
        "shard_info": None if reading.shard == WHOLE else reading.shard,
        "num_epochs": reading.epochs,
    }


def adopted(dataset: tf.data.Dataset, provider: Any, reading: Reading) -> Plan:
    """Returns the plan of a dataset that a user's own method made for a provider."""
    extending.refuse_batched(dataset, "mix or pack")
    plan = extending.plan_of(dataset)

    def relabel(block: Block) -> Block:
        meta, tally = block.meta.copy(), block.tally.copy()
        meta[:, TASK] = tally[:, 1] = reading.index
        return Block(block.data, meta, tally)

    schema = roles.with_roles(plan.schema, provider.output_features)
    labelled = dataclasses.replace(
        plan,
        start=lambda state: ((relabel(block), after) for block, after in plan.open(state)),
        steps=(),
        schema=schema,
        locate=None,
        tasks=(provider.name,),
    )
    return labelled.then(*counting_steps(labelled, provider.output_features, reading))


def counting_steps(plan: Plan, features: Mapping[str, Feature], reading: Reading) -> list[Step]:
    """Returns the step that tallies examples and tokens, if the reading asks for that."""

    def run(block: Block) -> Block:
        return block.counting(Count.EXAMPLES, 1).counting(Count.TOKENS, weigh(block))

    weigh = token_counter(plan, features)
    return [Step("count", plan.schema, run)] if reading.counting else []


def token_counter(plan: Plan, features: Mapping[str, Feature]) -> Callable[[Block], np.ndarray]:
    """Returns the function that gives each example's tokens, over all its output features."""
    spec = plan.schema.spec
    keys = [k for k, f in features.items() if k in spec and f.rank and not f.aligned_with]
    return lambda block: sum(
        (columns.lengths(block[key]) for key in keys), np.zeros(len(block), np.int64)
    )


def plan_for(provider: Any, reading: Reading) -> Plan:
    """Returns a provider's plan. A subclass's own `get_dataset` has the last word."""
    if not is_overridden(provider, "get_dataset"):
        return provider._plan(reading)
    options = arguments(reading)
    if not reading.trims:
        options["trim_output_features"] = False
    plan = adopted(provider.get_dataset(**options), provider, reading)
    own = {f"preprocessors in {provider.name}": lambda: method_digest(provider, "get_dataset")[:16]}
    return dataclasses.replace(plan, facts={**plan.facts, **own})
