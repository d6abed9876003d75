"""While any CUDA graph is being captured, code that is not compiled yet runs eagerly instead.

It hooks torch's graph object because every capture goes through that: decode, draft, piecewise,
breakable and memory-saver alike. Code that the warm-up compiled stays compiled.
"""

from contextlib import ExitStack
from typing import Any

from sglfix.patching.site import Function, Site

_capturing: set[int] = set()
_stance = ExitStack()


def hold_compiler_from_begin(site: Site) -> None:
    compiler = site.module.compiler
    set_stance = compiler.set_stance

    def wrap(capture_begin: Function) -> Function:
        def begin(graph: Any, *args: Any, **kwargs: Any) -> None:
            capture_begin(graph, *args, **kwargs)
            if not _capturing:
                _stance.enter_context(set_stance("eager_on_recompile"))
            _capturing.add(id(graph))
            site.acted("captures guarded")

        return _hidden_from_dynamo(compiler, begin)

    site.wrap(wrap)


def release_compiler_at_end(site: Site) -> None:
    def wrap(capture_end: Function) -> Function:
        def end(graph: Any, *args: Any, **kwargs: Any) -> None:
            try:
                capture_end(graph, *args, **kwargs)
            finally:
                _capturing.discard(id(graph))
                if not _capturing:
                    _stance.close()

        return _hidden_from_dynamo(site.module.compiler, end)

    site.wrap(wrap)


def _hidden_from_dynamo(compiler: Any, function: Function) -> Function:
    """A breakable graph begins captures in compiled code, where setting a stance is an error."""

    # Deferred to the call, since `disable` imports Dynamo, which takes over a second.
    hidden: list[Function] = []

    def call(*args: Any, **kwargs: Any) -> Any:
        if not hidden:
            hidden.append(compiler.disable(function))
        return hidden[0](*args, **kwargs)

    return call
