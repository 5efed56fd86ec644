"""The registries, in which tasks and mixtures are found by name."""

from __future__ import annotations

from collections.abc import KeysView, Mapping, Sequence
from typing import Any, cast

from textmix.core import providers
from textmix.core.errors import TextmixError, choices
from textmix.core.lazy import tf
from textmix.core.providers import DatasetProviderBase, SourceInfo
from textmix.core.shards import ShardInfo
from textmix.definitions import tasks_of
from textmix.registry.mixture import Members, Mixture, Rate
from textmix.registry.task import Function, Task
from textmix.sources.base import DataSource
from textmix.vocabularies.feature import Feature


class DatasetProviderRegistry:
    """A table of providers by name."""

    _REGISTRY: dict[str, Any]
    _KIND = "provider"

    @classmethod
    def add_provider(cls, name: str, provider: DatasetProviderBase) -> None:
        """Registers a provider that is already made."""
        providers.check_name(name, cls._KIND)
        if not isinstance(provider, DatasetProviderBase):
            raise TextmixError(f"Cannot register {provider!r}: it is no Task or Mixture.")
        for kind, table in [("task", providers.TASKS), ("mixture", providers.MIXTURES)]:
            if name in table:
                raise TextmixError(
                    f"A {kind} named {name!r} is already registered. Choose another name, or "
                    f"call {kind.title()}Registry.remove({name!r}) first."
                )
        cls._REGISTRY[name] = provider

    @classmethod
    def get(cls, name: str) -> Any:
        if name not in cls._REGISTRY:
            hint = choices(name, cls._REGISTRY, f"{cls._KIND}s")
            raise TextmixError(f"No {cls._KIND} is named {name!r}. {hint}")
        return cls._REGISTRY[name]

    @classmethod
    def names(cls) -> KeysView[str]:
        return dict(cls._REGISTRY).keys()

    @classmethod
    def remove(cls, name: str) -> None:
        """Forgets a name, if it is registered."""
        cls._REGISTRY.pop(name, None)

    @classmethod
    def reset(cls) -> None:
        cls._REGISTRY.clear()

    @classmethod
    def get_dataset(
        cls,
        name: str,
        sequence_length: Mapping[str, int] | None,
        split: str,
        use_cached: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: ShardInfo | None = None,
        num_epochs: int | None = 1,
    ) -> tf.data.Dataset:
        """Calls `get_dataset` of the provider with a name."""
        return cls.get(name).get_dataset(
            sequence_length=sequence_length,
            split=split,
            use_cached=use_cached,
            shuffle=shuffle,
            seed=seed,
            shard_info=shard_info,
            num_epochs=num_epochs,
        )


class TaskRegistry(DatasetProviderRegistry):
    """The registered tasks."""

    _REGISTRY = providers.TASKS
    _KIND = "task"

    @classmethod
    def add(
        cls,
        name: str,
        source: DataSource,
        output_features: Mapping[str, Feature],
        preprocessors: Sequence[Function] | None = None,
        postprocess_fn: Function | None = None,
        metric_fns: Sequence[Function] | None = None,
        metric_objs: Sequence[Any] | None = None,
        task_cls: type[Task] = Task,
        source_info: SourceInfo | None = None,
        **kwargs: Any,
    ) -> Task:
        """Makes a task of the class `task_cls`, registers it, and returns it."""
        optional = {
            "preprocessors": preprocessors,
            "postprocess_fn": postprocess_fn,
            "metric_fns": metric_fns,
            "metric_objs": metric_objs,
            "source_info": source_info,
        }
        kwargs |= {key: value for key, value in optional.items() if value is not None}
        task = task_cls(name=name, source=source, output_features=output_features, **kwargs)
        cls.add_provider(name, task)
        return task


class MixtureRegistry(DatasetProviderRegistry):
    """The registered mixtures."""

    _REGISTRY = providers.MIXTURES
    _KIND = "mixture"

    @classmethod
    def add(
        cls,
        name: str,
        tasks: Members,
        default_rate: Rate | None = None,
        mixture_cls: type[Mixture] = Mixture,
        source_info: SourceInfo | None = None,
        **kwargs: Any,
    ) -> Mixture:
        """Makes a mixture of the class `mixture_cls`, registers it, and returns it."""
        kwargs |= {"source_info": source_info} if source_info else {}
        mixture = mixture_cls(name=name, tasks=tasks, default_rate=default_rate, **kwargs)
        cls.add_provider(name, mixture)
        return mixture


def get_mixture_or_task(task_or_mixture_name: str) -> Task | Mixture:
    """Returns the registered task or mixture with a name."""
    return cast(Task | Mixture, providers.find(task_or_mixture_name))


def get_subtasks(task_or_mixture: Task | Mixture) -> list[Task]:
    """Returns a mixture's tasks, those of its sub-mixtures too, or else the task itself."""
    return cast(list[Task], list(tasks_of(providers.find(task_or_mixture))))
