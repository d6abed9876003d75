"""Runs one forward before a size's capture, where SGLang runs two.

The choice rests on the arguments alone, since each forward is a collective of all ranks.
"""

import ast
import inspect
import weakref
from typing import Any

from sglfix.fixes._shared.syntax import expression_at
from sglfix.patching.site import Function, Site

_HELPER = "_sglfix_warm_ups"

_is_compiled = False


def warm_up_once(site: Site) -> None:
    started: weakref.WeakSet[Any] = weakref.WeakSet()

    def warm_ups(capturer: Any) -> range:
        runner = getattr(capturer, "_cuda_graph_runner", capturer)
        # A first forward sets up state that the next one reads, and a profile counts on two.
        needs_two = capturer not in started or _is_compiled
        started.add(capturer)
        if needs_two or getattr(runner, "enable_profile_cuda_graph", False):
            return range(2)
        site.acted("warm-ups left out")
        return range(1, 2)

    site.rewrite(_ChosenWarmUps(), **{_HELPER: warm_ups})


def note_compiled_sizes(site: Site) -> None:
    def wrap(patch_model: Function) -> Function:
        signature = inspect.signature(patch_model)

        def noted(*args: Any, **kwargs: Any) -> Any:
            global _is_compiled
            _is_compiled = bool(signature.bind(*args, **kwargs).arguments.get("enable_compile"))
            return patch_model(*args, **kwargs)

        return noted

    site.wrap(wrap)


class _ChosenWarmUps(ast.NodeTransformer):
    def visit_For(self, node: ast.For) -> ast.AST:
        if ast.unparse(node.iter) == "range(2)":
            node.iter = expression_at(node.iter, f"{_HELPER}(self)")
        return node
