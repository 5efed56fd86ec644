"""Specs: the types and shapes of an example's values, known before any data is read.

A spec is a `TensorSpec`, or specs nested in dicts and tuples. Its *leaves* are the dense tensors of
known rank and the ragged tensors into which it can be taken apart. Each leaf is one column.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from textmix.core import columns, dtypes
from textmix.core.dtypes import DType

Spec = Any
Shape = tuple[int | None, ...]  # None is a size that varies.


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """One tensor of an example. Make it with `dense` or `ragged`.

    Attributes:
      shape: Its sizes. If `rank` is None they are unknown, and this is empty.
      dtype: The type of its values.
      rank: The number of its dimensions, if that is known.
      kind: How TensorFlow holds it.
      ragged_rank: How many dimensions of a ragged tensor have rows of unequal length.
      splits_dtype: The type of a ragged tensor's row offsets.
    """

    shape: Shape
    dtype: DType
    rank: int | None
    kind: Literal["dense", "ragged", "sparse"] = "dense"
    ragged_rank: int = 0
    splits_dtype: DType = dtypes.int64

    def with_shape(self, shape: Iterable[int | None]) -> "TensorSpec":
        return dataclasses.replace(self, shape=(sizes := tuple(shape)), rank=len(sizes))

    def __repr__(self) -> str:
        kind = "" if self.kind == "dense" else self.kind.title()
        shape = "<unknown>" if self.rank is None else self.shape
        return f"{kind}TensorSpec(shape={shape}, dtype={self.dtype.name})"


def dense(shape: Iterable[int | None] | None, dtype: Any) -> TensorSpec:
    sizes = tuple(size if size is None else int(size) for size in shape or ())
    return TensorSpec(sizes, dtypes.as_dtype(dtype), None if shape is None else len(sizes))


def ragged(
    shape: Iterable[int | None] | None,
    dtype: Any,
    ragged_rank: int | None = None,
    splits_dtype: Any = dtypes.int64,
) -> TensorSpec:
    spec = dense(shape, dtype)
    return dataclasses.replace(
        spec,
        kind="ragged",
        ragged_rank=len(spec.shape) - 1 if ragged_rank is None else ragged_rank,
        splits_dtype=dtypes.as_dtype(splits_dtype),
    )


def sparse(shape: Iterable[int | None] | None, dtype: Any) -> TensorSpec:
    return dataclasses.replace(dense(shape, dtype), kind="sparse")


TEXT = dense([], dtypes.string)
_INDICES = dense([None], dtypes.int64)


def is_dense(spec: Spec) -> bool:
    return isinstance(spec, TensorSpec) and spec.kind == "dense"


def is_leaf(spec: Spec) -> bool:
    return isinstance(spec, TensorSpec) and spec.kind != "sparse" and spec.rank is not None


def is_fixed(spec: Spec) -> bool:
    """Returns whether a spec is one dense tensor whose shape is the same in every example."""
    return is_dense(spec) and spec.rank is not None and None not in spec.shape


def common(first: Spec, second: Spec) -> Spec | None:
    """Returns the spec that covers two which differ in sizes at most, and else None."""
    if first == second:
        return first
    if not (isinstance(first, TensorSpec) and isinstance(second, TensorSpec)):
        return None
    if first.rank != second.rank or first.with_shape(second.shape) != second:
        return None
    pairs = zip(first.shape, second.shape, strict=True)
    return first.with_shape(size if size == other else None for size, other in pairs)


def children(value: Any) -> dict[str, Any]:
    """Returns the members of a dict or tuple, in the order of a struct's fields."""
    if isinstance(value, Mapping):
        return {str(key): value[key] for key in sorted(value)}
    return {str(index): part for index, part in enumerate(value or ())}


def parts(spec: Spec) -> dict[str, Spec] | None:
    """Returns the simpler specs that stand for a spec, or None for a leaf."""
    if is_leaf(spec):
        return None
    if not isinstance(spec, TensorSpec):
        return children(spec)
    flat = dense([None], spec.dtype)
    if spec.kind == "sparse":
        return {"dense_shape": _INDICES, "indices": _INDICES, "values": flat}
    return {"shape": _INDICES, "values": flat}


def leaves(spec: Spec) -> list[TensorSpec]:
    if (inner := parts(spec)) is None:
        return [spec]
    return [leaf for part in inner.values() for leaf in leaves(part)]


def leaf_columns(spec: Spec, column: pa.Array) -> list[pa.Array]:
    if (inner := parts(spec)) is None:
        return [column]
    return [leaf for key, part in inner.items() for leaf in leaf_columns(part, column.field(key))]


def assemble(spec: Spec, remaining: Iterator[pa.Array], size: int) -> pa.Array:
    """Puts the columns of a spec's leaves together. The inverse of `leaf_columns`."""
    if (inner := parts(spec)) is None:
        return next(remaining)
    return columns.struct(
        {key: assemble(part, remaining, size) for key, part in inner.items()}, size
    )


def nested(spec: Spec, remaining: Iterator[Any]) -> Any:
    """Returns the dicts and tuples of a spec, with the next value in place of each tensor."""
    if isinstance(spec, TensorSpec):
        return next(remaining)
    built = [nested(part, remaining) for part in children(spec).values()]
    if isinstance(spec, Mapping):
        by_key = dict(zip(sorted(spec), built, strict=True))
        return {key: by_key[key] for key in spec}
    if isinstance(spec, tuple):
        return type(spec)(*built) if hasattr(spec, "_fields") else tuple(built)
    return None


def tensors(spec: Spec) -> list[TensorSpec]:
    """Returns the tensor specs within a spec, in the order that `nested` takes them."""
    if isinstance(spec, TensorSpec):
        return [spec]
    return [each for part in children(spec).values() for each in tensors(part)]


def to_arrays(spec: Spec, column: pa.Array) -> list[np.ndarray]:
    """Returns an array for each leaf of a spec whose shapes are all fixed."""
    pairs = zip(leaves(spec), leaf_columns(spec, column), strict=True)
    return [columns.to_dense(part, leaf.shape).view(leaf.dtype.numpy) for leaf, part in pairs]


def empty(spec: Spec) -> pa.Array:
    """Returns the column of no examples."""
    shapes = [((0,) * (len(leaf.shape) + 1), leaf.dtype.stored) for leaf in leaves(spec)]
    return assemble(spec, (columns.from_dense(np.zeros(*each)) for each in shapes), 0)


def to_json(spec: Spec) -> Any:
    if isinstance(spec, Mapping):
        return {"kind": "dict", "parts": {key: to_json(part) for key, part in spec.items()}}
    if isinstance(spec, tuple):
        return {"kind": "tuple", "parts": list(map(to_json, spec))}
    if spec is None:
        return {"kind": "none"}
    shape = None if spec.rank is None else list(spec.shape)
    described = {"kind": spec.kind, "dtype": spec.dtype.name, "shape": shape}
    if spec.kind == "ragged":
        described |= {"ragged_rank": spec.ragged_rank, "splits_dtype": spec.splits_dtype.name}
    return described


def from_json(described: Any) -> Spec:
    match described["kind"]:
        case "dict":
            return {key: from_json(part) for key, part in described["parts"].items()}
        case "tuple":
            return tuple(map(from_json, described["parts"]))
        case "none":
            return None
        case "ragged":
            extra = described["ragged_rank"], described["splits_dtype"]
            return ragged(described["shape"], described["dtype"], *extra)
    return (sparse if described["kind"] == "sparse" else dense)(
        described["shape"], described["dtype"]
    )
