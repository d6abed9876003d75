"""Keeps the bytecode of modules that have none beside them, for a start in a new container."""

import hashlib
import marshal
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType
from typing import Any

from sglfix.host.user_cache import bytecode_folder

_CHECKSUM_BYTES = 32


def keep_compiled_modules(package: Path, on_compile: Callable[[str], None] | None = None) -> None:
    """Python calls this method only for a module whose own bytecode is absent or stale."""
    compile_source, folder = SourceFileLoader.source_to_code, bytecode_folder()

    def source_to_code(self: Any, data: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not isinstance(data, bytes) or not is_kept(str(path), package):
            return compile_source(self, data, path, *args, **kwargs)
        options = MAGIC_NUMBER, sys.flags.optimize, sys._xoptions, path, args
        entry = folder / hashlib.sha256(ascii(options).encode() + data).hexdigest()
        if code := _read(entry):
            return code
        code = compile_source(self, data, path, *args)
        if not sys.dont_write_bytecode and _write(entry, code) and on_compile:
            on_compile(self.name)
        return code

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign]


def is_kept(path: str, package: Path) -> bool:
    """Installed code, and SGLang's `package`: its own images install it from a checkout."""
    return "-packages/" in path or path.startswith(f"{package}/")


def _read(entry: Path) -> CodeType | None:
    with suppress(OSError), entry.open("rb") as file:
        checksum, body = file.read(_CHECKSUM_BYTES), file.read()
        # It is code, so another user's is not run.
        is_trusted = os.fstat(file.fileno()).st_uid in (0, os.geteuid())
        if is_trusted and checksum == hashlib.sha256(body).digest():
            code: CodeType = marshal.loads(body)
            return code
    return None


def _write(entry: Path, code: CodeType) -> bool:
    """A file that is cut short, or read meanwhile, fails its checksum."""
    body = marshal.dumps(code)
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_bytes(hashlib.sha256(body).digest() + body)
        return True
    return False
