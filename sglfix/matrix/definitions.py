"""Finds one definition in a module's source."""

import ast
import re
from contextlib import suppress

_Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def find_definition(source: str, qualname: str) -> ast.AST | None:
    """Parses only the lines around it if it can, since whole modules take several times as long."""
    names = qualname.split(".")
    if not all(name in source for name in names):
        return None
    with suppress(SyntaxError):  # The cut went through a string or a bracket.
        if node := _in_tree(ast.parse(_excerpt(source, names)), names):
            return node
    return _in_tree(ast.parse(source), names)


def _excerpt(source: str, names: list[str], indent: str = "") -> str:
    name, *inner = names
    heads = list(re.finditer(rf"\n{indent}(?:class|def|async def) {name}\b", source))
    if not heads:
        return ""
    head = heads[-1]
    following = re.compile(rf"\n[ \t]{{0,{len(indent)}}}[^\s#)]").search(source, head.end())
    end = following.start() if following else len(source)
    if not inner:
        # From the blank line before it, to take in its decorators.
        return source[source.rfind("\n\n", 0, head.start() + 1) + 1 : end]
    body = source[head.end() : end]
    first_line = re.search(r"\n([ \t]+)\S", body)
    method = _excerpt(body, inner, first_line[1]) if first_line else ""
    return f"{indent}class {name}:\n{method}"


def _in_tree(module: ast.Module, names: list[str]) -> ast.AST | None:
    node: ast.Module | _Definition = module
    for name in names:
        matches = [
            each for each in node.body if isinstance(each, _Definition) and each.name == name
        ]
        if not matches:
            return None
        node = matches[-1]  # As in Python, a later definition wins.
    return node
