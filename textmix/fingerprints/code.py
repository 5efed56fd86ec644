"""What a function's code says, apart from its layout and the Python that compiled it."""

import ast
import dis
import functools
import importlib.util
import inspect
import textwrap
import types
from collections.abc import Iterator
from typing import Any


@functools.lru_cache(maxsize=4096)
def source_of(code: types.CodeType, filename: str) -> str:
    """Returns a function's normalized source, or its bytecode if the source is unknown."""
    try:
        if code.co_name == "<lambda>":
            lambdas = _lambdas(module_source(code))
            points = [(line, column) for line, _, column, end in code.co_positions() if end]
            node: Any = [
                node
                for node in lambdas
                if node.lineno == code.co_firstlineno
                and all(_start(node.body) <= point <= _end(node.body) for point in points)
            ][-1]
        else:
            node = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
            node.name = "f"
            node.decorator_list = []
            node.returns = None
            if ast.get_docstring(node) is not None:
                node.body = node.body[1:] or [ast.Pass()]
        return ast.unparse(node)
    except (OSError, SyntaxError, IndexError):
        constants = [
            source_of(c, filename) if inspect.iscode(c) else sorted(map(repr, c))
            if isinstance(c, frozenset) else c
            for c in code.co_consts
        ]  # fmt: skip
        return repr((code.co_code, code.co_names, constants))


def module_source(code: types.CodeType) -> str:
    """Returns the text of the file or notebook cell that defines a function, if it is known."""
    try:
        return _if_python("".join(inspect.findsource(code)[0]))
    except OSError:
        return ""


@functools.lru_cache(maxsize=16)
def _if_python(text: str) -> str:
    try:
        ast.parse(text)
    except SyntaxError:  # A notebook's cell may hold shell commands.
        return ""
    return text


@functools.lru_cache(maxsize=16)
def _lambdas(text: str) -> list[Any]:
    return [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Lambda)]


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from names_in(inner)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


@functools.lru_cache(maxsize=4096)
def imports_in(code: types.CodeType, package: str | None) -> list[str]:
    """Returns the modules that a function may import as it runs."""
    steps = list(_instructions(code))
    modules = []
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (package or not level.argval):
            name = importlib.util.resolve_name("." * level.argval + step.argval, package)
            modules += [name, *(f"{name}.{member}" for member in members.argval or ())]
    return modules


@functools.lru_cache(maxsize=4096)
def loops(code: types.CodeType) -> bool:
    return any(each.opname == "FOR_ITER" for each in _instructions(code))
