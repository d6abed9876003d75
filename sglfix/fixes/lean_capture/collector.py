"""Keeps a capture's garbage collections from walking the imports, once those are frozen."""

import ast
import gc
from types import SimpleNamespace

from sglfix.fixes._shared.frozen_imports import imports_are_frozen
from sglfix.fixes._shared.syntax import statement_at
from sglfix.patching.site import Site

_HELPER = "_sglfix_collector"


def leave_imports_frozen(site: Site) -> None:
    def collector() -> object:
        if not imports_are_frozen():
            return gc
        site.acted("collections shortened")
        return SimpleNamespace(**vars(gc) | dict.fromkeys(("freeze", "unfreeze"), lambda: None))

    site.rewrite(_OwnCollector(), **{_HELPER: collector})


class _OwnCollector(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.body.insert(0, statement_at(node.body[0], f"gc = {_HELPER}()"))
        return node
