"""What the runtime hands to a fix for each of its targets."""

import ast
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

Function = Callable[..., Any]


class Site(Protocol):
    module: ModuleType
    """The loaded module that holds the target."""

    def acted(self, action: str, /) -> None:
        """Counts one action for `sglfix status`. Not for every token, or for traced code."""

    def say(self, message: str, /) -> None:
        """Tells the operator."""

    def module_of(self, target: str, /) -> ModuleType | None:
        """The module of another target of this fix, if this install has it and has loaded it."""

    def wrap(self, make_wrapper: Callable[[Function], Function]) -> None:
        """Replaces the target with `make_wrapper(original)`.

        The wrapper must be a plain function: Dynamo silently skips wrapt's wrappers.
        """

    def rewrite(self, transformer: ast.NodeTransformer, **helpers: Function) -> None:
        """Recompiles the target, a method, from its transformed source. Helpers become globals."""


Patch = Callable[[Site], None]
