"""Runs a function that was traced on one example on a whole block, where that is exact.

A function qualifies if each op that depends on the example takes scalars, gives scalars, and
is on the list below. Such an op does the same to each element of a vector.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

_ANY = None
# For each op, the inputs that may depend on the example.
_ELEMENT_WISE: dict[str, tuple[str, ...] | None] = {
    **dict.fromkeys(["Identity", "StringJoin", "StringLower", "StringUpper", "StringStrip"], _ANY),
    **dict.fromkeys(["StaticRegexReplace", "StaticRegexFullMatch", "StringLength"], _ANY),
    **dict.fromkeys(["AsString", "StringToNumber", "StringToHashBucketFast", "Cast"], _ANY),
    **dict.fromkeys(["Add", "AddV2", "Sub", "Mul", "Neg", "Abs", "RealDiv", "SelectV2"], _ANY),
    **dict.fromkeys(["FloorDiv", "FloorMod", "Minimum", "Maximum"], _ANY),
    **dict.fromkeys(["Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"], _ANY),
    **dict.fromkeys(["LogicalAnd", "LogicalOr", "LogicalNot"], _ANY),
    **dict.fromkeys(["RegexReplace", "RegexFullMatch", "Substr"], ("input",)),
    "DecodeCSV": ("records",),
    "GatherV2": ("indices",),
}
# On floats, the vector and scalar kernels of these may round, overflow or treat NaN differently.
_NOT_ON_FLOATS = {"Cast", "FloorDiv", "FloorMod", "Minimum", "Maximum"}


def _arguments(op: tf.Operation) -> dict[str, Any]:
    """Returns an op's input tensors, by the names of its parameters."""
    inputs = iter(op.inputs)
    named = {}
    for arg in op.op_def.input_arg:
        if arg.number_attr:
            named[arg.name] = [next(inputs) for _ in range(op.get_attr(arg.number_attr))]
        elif arg.type_list_attr:
            named[arg.name] = [next(inputs) for _ in op.get_attr(arg.type_list_attr)]
        else:
            named[arg.name] = next(inputs)
    return named


def _is_exact(op: tf.Operation, varying: set[str]) -> bool:
    if op.type not in _ELEMENT_WISE or any(out.shape.rank != 0 for out in op.outputs):
        return False
    if op.type in _NOT_ON_FLOATS and op.inputs[0].dtype.is_floating:
        return False
    free = _ELEMENT_WISE[op.type]
    return all(
        tensor.shape.rank == 0 and (free is _ANY or name in free)
        for name, tensors in _arguments(op).items()
        for tensor in tf.nest.flatten(tensors)
        if tensor.name in varying
    )


def _needed(graph: Any) -> list[tf.Operation]:
    """Returns the ops that tf.data would run: those with effects, and what they or results need."""
    needed = {tensor.op for tensor in graph.outputs}
    for op in reversed(graph.get_operations()):
        if op in needed or op.op_def.is_stateful:
            needed.update([op, *op.control_inputs, *(tensor.op for tensor in op.inputs)])
    return [op for op in graph.get_operations() if op in needed]


def lift(function: Any) -> Callable[[Sequence[Any], int], list[tf.Tensor]] | None:
    """Returns a concrete function's form for vectors of a given size, or None if in doubt."""
    graph = function.graph
    inputs = graph.inputs[: len(graph.inputs) - len(graph.external_captures)]
    outputs = tf.nest.flatten(function.structured_outputs)
    if not all(isinstance(out, tf.Tensor) and out.shape.rank == 0 for out in outputs):
        return None
    if len(inputs) != len(tf.nest.flatten(function.structured_input_signature)):
        return None
    constants = {inner.name: outer for outer, inner in graph.captures}
    if any(value.dtype == tf.resource for value in constants.values()):
        return None
    varying = {tensor.name for tensor in inputs}
    program = []
    for op in _needed(graph):
        if op.type in ("Placeholder", "NoOp"):
            continue
        if op.type == "Const":
            value = tf.make_ndarray(op.get_attr("value"))
            constants[op.outputs[0].name] = tf.constant(value, op.outputs[0].dtype)
            continue
        if any(tensor.name in varying for tensor in op.inputs):
            if not _is_exact(op, varying):
                return None
            varying.update(out.name for out in op.outputs)
        elif op.type not in _ELEMENT_WISE:
            return None
        kernel = getattr(tf.raw_ops, op.type)
        named = _arguments(op)
        accepted = inspect.signature(kernel).parameters
        attributes = {a.name: op.get_attr(a.name) for a in op.op_def.attr if a.name in accepted}
        names = tf.nest.map_structure(lambda tensor: tensor.name, named)
        program.append((kernel, names, attributes, [out.name for out in op.outputs]))
    input_names = [t.name for t in inputs]
    output_names = [t.name for t in graph.outputs]

    def run(vectors: Sequence[Any], size: int) -> list[tf.Tensor]:
        known = constants | dict(zip(input_names, vectors, strict=True))
        for kernel, names, attributes, results in program:
            computed = kernel(**tf.nest.map_structure(known.get, names), **attributes)
            known.update(zip(results, tf.nest.flatten(computed), strict=True))
        return [known[n] if n in varying else tf.fill([size], known[n]) for n in output_names]

    return run
