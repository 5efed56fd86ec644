"""The types of values. They have TensorFlow's names, and need no TensorFlow."""

import collections
import dataclasses
import functools
import importlib
from typing import Any

import numpy as np

from textmix.core.errors import TextmixError
from textmix.core.lazy import tf

# Arrow lacks these types, so a column holds their bits as integers of the same width.
_STORED_AS = {"bfloat16": "uint16", "complex64": "uint64", "string": "object"}


@dataclasses.dataclass(frozen=True)
class DType:
    """The type of a tensor's values. `as_dtype` gives one object for each name."""

    name: str

    @property
    def is_integer(self) -> bool:
        return self.name.startswith(("int", "uint"))

    @property
    def is_floating(self) -> bool:
        return self.name.startswith(("float", "bfloat"))

    @functools.cached_property
    def stored(self) -> np.dtype:
        """The NumPy type of the values in a column."""
        return np.dtype(_STORED_AS.get(self.name, self.name))

    @functools.cached_property
    def numpy(self) -> np.dtype:
        """The NumPy type of the values in a batch."""
        if self.name == "bfloat16":
            return np.dtype(importlib.import_module("ml_dtypes").bfloat16)
        return np.dtype(object if self.name == "string" else self.name)

    @property
    def tensorflow(self) -> Any:
        return tf.as_dtype(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    def __repr__(self) -> str:
        return f"tf.{self.name}"  # What a user gets on reading a public attribute.

    def __str__(self) -> str:
        return f"<dtype: {self.name!r}>"  # Stored fingerprints hold this text.


_named = functools.cache(DType)


def as_dtype(value: Any) -> DType:
    """Takes a type of NumPy, of TensorFlow or of ours, or its name."""
    if isinstance(value, DType) or hasattr(value, "as_datatype_enum"):
        return _named(value.name)
    if isinstance(value, str) and value in _STORED_AS:
        return _named(value)
    try:
        numpy_type = np.dtype(value)
    except TypeError:
        raise TextmixError(f"{value!r} is no dtype. Give one such as np.int32.") from None
    return _named("string" if numpy_type.kind in "OSU" else numpy_type.name)


string, boolean, int32, int64, float32 = map(
    _named, ["string", "bool", "int32", "int64", "float32"]
)


class DTypeField:
    """A dataclass field that takes any dtype, and reads as a `tf.DType`, as in SeqIO.

    Reading it imports TensorFlow, so textmix itself calls `dtype_of`.
    """

    def __init__(self, default: DType | None = None):
        self._default = default

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is not None:
            return dtype_of(instance).tensorflow
        if self._default is None:
            raise AttributeError("dtype")  # Tells `dataclasses` that the field is required.
        return self._default

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)["dtype"] = as_dtype(value)


def dtype_of(feature: Any) -> DType:
    """Returns the `dtype` of a feature or feature spec, without importing TensorFlow."""
    return as_dtype(vars(feature).get("dtype") or feature.dtype)


class DTypeDict(collections.UserDict):
    """A dict of dtypes that read as `tf.DType`s. Its `data` holds them as they were given."""

    def __getitem__(self, key: str) -> Any:
        return as_dtype(self.data[key]).tensorflow
