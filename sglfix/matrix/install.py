"""Finds an SGLang install and reads its source, without importing it."""

import ast
import gc
import hashlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from sglfix.matrix.catalog import Library, Target
from sglfix.matrix.fingerprint import fingerprint, names_in

CLEAN = "clean"
"""The shape of a function that lacks its target's marker or feature, whatever else it holds."""

NOT_IN_MODULE = "not-in-module"
UNREADABLE = "unreadable"


class NoSGLangError(Exception):
    pass


class Found(NamedTuple):
    location: str
    shape: str
    lacks: list[str]


class Install:
    def __init__(self, package: Path, search_path: list[str] | None = None) -> None:
        self.package = package
        self._search_path = [*(search_path or []), str(package.parent)]
        self._modules: dict[str, tuple[bytes, ast.Module] | None] = {}

    def version(self, distribution: str) -> str | None:
        return next((each.version for each in self._distributions(distribution)), None)

    def has(self, library: Library) -> bool:
        package = Path(library["file"]).parts[0]
        for folder in map(Path, self._search_path):
            if (folder / package).is_dir():
                path = folder / library["file"]
                content = path.read_bytes() if path.is_file() else b""
                return hashlib.sha256(content).hexdigest() == library["sha256"]
        return any(
            library["pin"] in (each.requires or []) for each in self._distributions("sglang")
        )

    def find(self, target: Target) -> Found | None:
        """The target at the first of its locations that exists. None if no module of them does."""
        closest = None
        for location in target["at"]:
            module_name, qualname = location.split(":")
            try:
                module = self._module(module_name)
            except (OSError, SyntaxError, ValueError):
                return Found(location, UNREADABLE, [])
            if module is None:
                continue
            if (node := _definition(module[1], qualname)) is None:
                closest = Found(location, NOT_IN_MODULE, [])
                continue
            names = names_in(node)
            lacks = [name for name in target.get("needs", []) if name not in names]
            has_marker = "marker" not in target or target["marker"] in names
            has_feature = target.get("feature", "").encode() in module[0]
            return Found(
                location, fingerprint(node) if has_marker and has_feature else CLEAN, lacks
            )
        return closest

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Keeps syntax trees for the span. Scanning them for garbage would take 40% of it."""
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            self._modules.clear()
            if was_enabled:
                gc.enable()

    def _distributions(self, name: str) -> Iterable[importlib.metadata.Distribution]:
        return importlib.metadata.distributions(name=name, path=self._search_path)

    def _module(self, name: str) -> tuple[bytes, ast.Module] | None:
        if name not in self._modules:
            path = self.package.joinpath(*name.split(".")[1:]).with_suffix(".py")
            if path.exists():
                source = path.read_bytes()
                self._modules[name] = source, ast.parse(source, path)
            else:
                self._modules[name] = None
        return self._modules[name]


def find_install(site: Path | None = None) -> Install:
    """The install in `site`, or else the one that `import sglang` would load."""
    if site is None:
        spec = importlib.util.find_spec("sglang")
        if spec is None or spec.origin is None:
            raise NoSGLangError(f"SGLang is not installed for {sys.executable}")
        return Install(Path(spec.origin).parent, sys.path)
    if (site / "sglang" / "__init__.py").is_file():
        return Install(site.absolute() / "sglang")
    if not site.is_dir():
        raise NoSGLangError(f"no SGLang in {str(site)!r}: it is not a folder")
    raise NoSGLangError(
        f"no SGLang in {str(site)!r}: name the folder that holds sglang/, such as site-packages"
    )


def _definition(module: ast.Module, qualname: str) -> ast.AST | None:
    node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef = module
    for name in qualname.split("."):
        matches = [
            child
            for child in node.body
            if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
            and child.name == name
        ]
        if not matches:
            return None
        node = matches[-1]  # As in Python, a later definition wins.
    return node
