"""The source files that an import will probably load, found without running any of them."""

import importlib.util
import pkgutil
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path

# A parser would take as long as the compiler, and a wrong guess only costs a spare CPU's time.
_NOT_RUN_AT_IMPORT = re.compile(
    r"^(?:(?:async )?def |class |if (?:\w+\.)?TYPE_CHECKING:).*\n(?:[ )].*\n|\n)*", re.MULTILINE
)
_IMPORT = re.compile(r"^ *(?:from ([\w.]+) )?import (\([^)]*\)|.+)", re.MULTILINE)
_FIRST_NAMES = re.compile(r"(?:^\(?|,)\s*([\w.]+)")
_COMMENT = re.compile(r"#.*")


def likely_imports(name: str, seen: set[str]) -> Iterator[ModuleSpec]:
    """In the order of a real import. Skips the modules in `seen`, and adds to it."""
    if name in seen or not name:
        return
    seen.add(name)
    yield from likely_imports(name.rpartition(".")[0], seen)
    spec = _find(name)
    if spec and isinstance(spec.loader, SourceFileLoader):
        yield spec
        with suppress(OSError):
            source = Path(spec.loader.path).read_text(errors="replace")
            for each in _imported_by(source, spec.parent):
                yield from likely_imports(each, seen)


@cache
def _find(name: str) -> ModuleSpec | None:
    """Asks each folder's own finder, since Python's would import the parent packages."""
    with suppress(ImportError, ValueError):
        if not (parent := name.rpartition(".")[0]):
            return importlib.util.find_spec(name)
        for folder in getattr(_find(parent), "submodule_search_locations", None) or ():
            if (finder := pkgutil.get_importer(folder)) and (spec := finder.find_spec(name)):
                return spec
    return None


def _imported_by(source: str, package: str | None) -> Iterator[str]:
    for origin, names in _IMPORT.findall(_NOT_RUN_AT_IMPORT.sub("", source)):
        with suppress(ImportError):
            prefix = f"{importlib.util.resolve_name(origin, package)}." if origin else ""
            yield prefix[:-1]
            yield from (prefix + each for each in _FIRST_NAMES.findall(_COMMENT.sub("", names)))
