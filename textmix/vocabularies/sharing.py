"""Loads a model once, however many vocabularies hold the same content."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any, Self

_loaded: weakref.WeakValueDictionary[tuple, Any] = weakref.WeakValueDictionary()
_loading = threading.Lock()


class SharedModel:
    """A model made from its files' bytes, which are also all that a pickle of it holds."""

    _content: tuple

    @classmethod
    def load(cls, *content: Hashable) -> Self:
        with _loading:
            if (model := _loaded.get((cls, content))) is None:
                model = _loaded[cls, content] = cls(*content)
                model._content = content
            return model

    def __reduce__(self) -> tuple:
        return _load, (type(self), *self._content)


def _load(kind: type[SharedModel], *content: Hashable) -> SharedModel:
    """cloudpickle would send the class method itself by value, with this module's lock."""
    return kind.load(*content)
