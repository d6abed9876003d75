"""Finds an SGLang install and reads its source, without importing it."""

import hashlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sglfix.matrix.catalog import Library, Readings, Target, load_readings
from sglfix.matrix.definitions import find_definition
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
    def __init__(self, package: Path, readings: Readings, search_path: Iterable[str] = ()) -> None:
        """Adds to `readings` whatever it has to parse."""
        self.package, self._readings = package, readings
        self._search_path = [*search_path, str(package.parent)]

    def version(self, distribution: str) -> str | None:
        return next((each.version for each in self._distributions(distribution)), None)

    def has(self, library: Library) -> bool:
        package = Path(library["file"]).parts[0]
        for folder in map(Path, self._search_path):
            if (folder / package).is_dir():
                path = folder / library["file"]
                content = path.read_bytes() if path.is_file() else b""
                return hashlib.sha256(content).hexdigest() == library["sha256"]
        sglang = next(iter(self._distributions("sglang")), None)  # A later one is hidden by it.
        return bool(sglang and library["pin"] in (sglang.requires or []))

    def find(self, target: Target) -> Found | None:
        """The target at the first of its locations that exists. None if no module of them does."""
        modules = [location.split(":")[0] for location in target["at"]]
        question = [target.get(key) for key in ("at", "marker", "feature", "needs")]
        key = hashlib.sha256(repr([question, *map(self._hash, modules)]).encode()).hexdigest()[:16]
        if key not in self._readings:
            if not (found := self._parse(target)):
                return None
            self._readings[key] = target["at"].index(found.location), found.shape, found.lacks
        index, shape, lacks = self._readings[key]
        return Found(target["at"][index], shape, lacks)

    def _parse(self, target: Target) -> Found | None:
        closest, was_renamed = None, False
        for location in target["at"]:
            module_name, qualname = location.split(":")
            try:
                if (source := self._source(module_name)) is None:
                    continue
                node = find_definition(source, qualname)
            except (OSError, SyntaxError, ValueError):
                return Found(location, UNREADABLE, [])
            if node is None:
                closest = Found(location, NOT_IN_MODULE, [])
                was_renamed |= "marker" in target and target["marker"] in source
                continue
            names = names_in(node)
            lacks = [name for name in target.get("needs", []) if name not in names]
            has_marker = "marker" not in target or target["marker"] in names
            if was_renamed and not has_marker:  # Its old home is clean, but the code lives on.
                break
            has_feature = target.get("feature", "") in source
            return Found(
                location, fingerprint(node) if has_marker and has_feature else CLEAN, lacks
            )
        return closest

    def _distributions(self, name: str) -> Iterable[importlib.metadata.Distribution]:
        return importlib.metadata.distributions(name=name, path=self._search_path)

    def _path(self, module: str) -> Path:
        return self.package.joinpath(*module.split(".")[1:]).with_suffix(".py")

    def _hash(self, module: str) -> str:
        try:
            return hashlib.sha256(self._path(module).read_bytes()).hexdigest()
        except OSError as error:
            return type(error).__name__

    def _source(self, module: str) -> str | None:
        path = self._path(module)
        return importlib.util.decode_source(path.read_bytes()) if path.exists() else None


def find_install(site: Path | None = None) -> Install:
    """The install in `site`, or else the one that `import sglang` would load."""
    if site is None:
        spec = importlib.util.find_spec("sglang")
        if spec is None or spec.origin is None:
            raise NoSGLangError(f"SGLang is not installed for {sys.executable}")
        return Install(Path(spec.origin).parent, load_readings(), sys.path)
    if (site / "sglang" / "__init__.py").is_file():
        return Install(site.absolute() / "sglang", load_readings())
    if not site.is_dir():
        raise NoSGLangError(f"no SGLang in {str(site)!r}: it is not a folder")
    raise NoSGLangError(
        f"no SGLang in {str(site)!r}: name the folder that holds sglang/, such as site-packages"
    )
