"""What the folders below `providers` may use of a `Task` and of a `Mixture`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

from textmix.preprocessors.pipeline import Preprocessor
from textmix.sources.base import DataSource
from textmix.vocabularies.feature import Feature


class ProviderDefinition(Hashable, Protocol):
    @property
    def name(self) -> str: ...
    @property
    def splits(self) -> Sequence[str]: ...
    @property
    def output_features(self) -> Mapping[str, Feature]: ...


class TaskDefinition(ProviderDefinition, Protocol):
    _cache_index: int | None

    @property
    def source(self) -> DataSource: ...
    @property
    def version(self) -> str | None: ...
    @property
    def id_field(self) -> str: ...
    @property
    def preprocessors(self) -> Sequence[Callable[..., Any]]: ...
    @property
    def shuffle_buffer_size(self) -> int | None: ...
    @property
    def supports_caching(self) -> bool: ...
    @property
    def requires_caching(self) -> bool: ...
    def _steps(
        self, before_cache: bool, lengths: Mapping[str, Any] | None
    ) -> list[Preprocessor]: ...
