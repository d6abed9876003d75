"""The two ways a fix changes SGLang in memory. Each can be checked and undone."""

import ast
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from sglfix.fixes.site import Function
from sglfix.runtime.messages import say

_ABSENT = object()


class Edit(NamedTuple):
    owner: object
    name: str
    old: object
    new: object

    def is_live(self) -> bool:
        current: Any = getattr(self.owner, self.name, None)
        # Another patch may have wrapped ours, which still runs then.
        return inspect.unwrap(current, stop=lambda inner: inner is self.new) is self.new

    def undo(self) -> None:
        if self.old is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.old)


@dataclass
class TargetSite:
    """The runtime's side of `sglfix.fixes.site.Site`."""

    module: ModuleType
    location: str
    late: bool
    edits: list[Edit]
    acted: Callable[[str], None]
    module_of: Callable[[str], ModuleType | None]

    def say(self, message: str) -> None:
        say(message)

    def wrap(self, make_wrapper: Callable[[Function], Function]) -> None:
        owner, name, original = self._resolve()
        wrapper = functools.wraps(original)(make_wrapper(original))
        self._set(owner, name, wrapper)
        if self.late and owner is self.module:
            self._repair_aliases(original, wrapper)

    def rewrite(self, transformer: ast.NodeTransformer, **helpers: Function) -> None:
        owner, name, method = self._resolve()
        function = inspect.unwrap(method)
        if not isinstance(function, FunctionType) or function.__globals__ is not vars(self.module):
            raise TypeError(f"{name} has been replaced by other code")
        code = _recompile(function, owner.__name__, transformer)
        for helper_name, helper in helpers.items():
            self._set(self.module, helper_name, helper)
        # Swapping the code also reaches bound methods and subclasses that already exist.
        self._set(function, "__code__", code)
        self._set(owner, name, method)  # Unchanged; recorded so that a replacement shows.

    def _resolve(self) -> tuple[Any, str, Function]:
        *path, name = self.location.split(":")[1].split(".")
        owner = functools.reduce(getattr, path, self.module)
        if not callable(function := vars(owner).get(name)):
            raise AttributeError(f"{owner.__name__} has no function {name}")
        return owner, name, function

    def _repair_aliases(self, original: Function, wrapper: Function) -> None:
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("sglang."):
                for alias, value in list(getattr(module, "__dict__", {}).items()):
                    if value is original:
                        self._set(module, alias, wrapper)

    def _set(self, owner: object, name: str, value: object) -> None:
        old = getattr(owner, name, _ABSENT)
        setattr(owner, name, value)
        self.edits.append(Edit(owner, name, old, value))


def _recompile(method: FunctionType, class_name: str, transformer: ast.NodeTransformer) -> CodeType:
    lines, first_line = inspect.getsourcelines(method)
    # The class statement keeps `super()` working; the blank lines keep tracebacks right.
    source = "\n" * (first_line - 2) + f"class {class_name}:\n" + "".join(lines)
    tree = ast.parse(source)
    before = ast.dump(tree)
    tree = ast.fix_missing_locations(transformer.visit(tree))
    if ast.dump(tree) == before:
        raise ValueError(f"{method.__name__} holds nothing to rewrite")
    code: CodeType = compile(tree, method.__code__.co_filename, "exec", dont_inherit=True)
    for name in (class_name, method.__name__):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code
