"""How a function uses the variables around it, as its syntax tree shows.

A variable that the function changes, such as a memo or a counter, has another value after each
call. Its present value cannot enter a digest, so what it started as must.
"""

import ast
import dataclasses
import functools
import re
from collections.abc import Iterator

_CHANGING_METHODS = {"append", "add", "extend", "setdefault", "update", "appendleft", "popleft"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


@dataclasses.dataclass
class Use:
    """What some code does with one variable.

    Attributes:
      read: Whether the value may reach the code's result.
      order_matters: Whether the code does more than look up keys in it.
      changed_keys: The constant keys under which the code stores.
      changed_freely: Whether the code changes it in any other way.
    """

    read: bool = False
    order_matters: bool = False
    changed_keys: set[object] = dataclasses.field(default_factory=set)
    changed_freely: bool = False

    @property
    def changed(self) -> bool:
        return self.changed_freely or bool(self.changed_keys)


def _note(use: Use, name: ast.Name, parents: dict[ast.AST, ast.AST]) -> None:
    """Adds one reading of a name to its use."""
    parent = parents[name]
    outermost = name
    while isinstance(above := parents[outermost], ast.Subscript) and above.value is outermost:
        outermost = above  # type: ignore[assignment]
    method = above.attr if isinstance(above, ast.Attribute) else None
    changes = method in _CHANGING_METHODS and getattr(parents[above], "func", None) is above
    if changes or not isinstance(outermost.ctx, ast.Load):
        key = parent.slice if outermost is not name else None  # type: ignore[attr-defined]
        if isinstance(key, ast.Constant):
            use.changed_keys.add(key.value)
        else:
            use.changed_freely = True
        # A call whose result is used, as that of `setdefault` is, reads too.
        use.read |= changes and not isinstance(parents[parents[above]], ast.Expr)
        return
    tested = isinstance(parent, ast.Compare) and parent.left is not name
    use.read = True
    use.order_matters |= outermost is name and method != "get" and not tested


@functools.lru_cache(maxsize=4096)
def uses(source: str) -> dict[str, Use]:
    """Returns the use of each name in a function. Code without source has none."""
    tree = ast.parse(source)
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    outer = {
        n for node in parents if isinstance(node, ast.Global | ast.Nonlocal) for n in node.names
    }
    by_name: dict[str, Use] = {}
    for node in parents:
        if isinstance(node, ast.Name):
            use = by_name.setdefault(node.id, Use())
            if isinstance(node.ctx, ast.Load):
                _note(use, node, parents)
            else:
                use.changed_freely |= node.id in outer
    return by_name


@functools.lru_cache(maxsize=4096)
def stored_attributes(source: str) -> set[str]:
    nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    return {node.attr for node in nodes if not isinstance(node.ctx, ast.Load)}


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    """Yields the simple statements and loops that a module runs itself."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.For):
            yield child
        elif not isinstance(child, _DEFINITIONS):
            yield from _statements(child)


@functools.lru_cache(maxsize=256)
def initialization(module_source: str, name: str) -> tuple[list[str], list[str]]:
    """Returns the statements by which a module sets a variable, and the other names in them."""
    statements = []
    names = set()
    for statement in _statements(ast.parse(module_source)):
        name_nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        bound = {node.id for node in name_nodes if isinstance(node.ctx, ast.Store)}
        if name in {node.id for node in name_nodes}:
            text = ast.unparse(statement)
            if name in bound or uses(text)[name].changed:
                value = getattr(statement, "value", None)
                statements += [] if value and _is_blank(value) and name in bound else [text]
                names |= {node.id for node in name_nodes} - bound - {name}
    return statements, sorted(names) if statements else []


def _is_blank(value: ast.AST) -> bool:
    """Returns whether a value is how a memo starts, so that it adds nothing to a digest."""
    return ast.unparse(value) in ("{}", "[]", "None", "dict()", "list()", "set()")


def looks_changed(source: str, name: str) -> bool:
    """Returns whether rules 1 leave a variable out. They also leave out some that are only read."""
    stores = r"\[[^\n]*\] [-+]?= |\.(append|add|extend|setdefault|update)\("
    declared = rf"\b(global|nonlocal) [\w, ]*\b{name}\b"
    return name in source and bool(re.search(rf"(?<![\w.]){name}({stores})|{declared}", source))
