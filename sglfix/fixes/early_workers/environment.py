"""Shows that a spare has imported SGLang under the environment that its launcher wants for it."""

import ast
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# Native code reads variables unseen. These are read by Python alone, or at a first compile or
# connection.
_SAFE_TO_SET_LATE = (
    "SGLANG_",
    "CUTE_DSL_CACHE_DIR",
    "DG_JIT_CACHE_DIR",
    "DG_JIT_USE_NVRTC",
    "NCCL_CUMEM_ENABLE",
    "NCCL_GRAPH_MIXING_SUPPORT",
    "NCCL_MNNVL_ENABLE",
    "NCCL_NVLS_ENABLE",
    "PROMETHEUS_MULTIPROC_DIR",
    "TLLM_LOG_LEVEL",
    "TORCHINDUCTOR_CACHE_DIR",
)


def constants_set_by(function: ast.AST, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that this function of the launcher's will set, whatever the arguments."""
    values = {}
    for statement in getattr(function, "body", []):
        condition = ""
        if isinstance(statement, ast.If):
            condition, statement = ast.unparse(statement.test), statement.body[0]
        match statement:
            case ast.Assign(
                [ast.Subscript(ast.Attribute(attr="environ"), ast.Constant(str(name)))],
                ast.Constant(str(value)),
            ):
                is_default = bool(condition)
            case ast.Expr(
                ast.Call(
                    ast.Attribute(ast.Attribute(attr="environ"), "setdefault"),
                    [ast.Constant(str(name)), ast.Constant(str(value))],
                )
            ):
                is_default = True
            case _:
                continue
        if (not condition or name in condition) and not (is_default and name in environ):
            values[name] = value
    return values


@contextmanager
def watching_reads() -> Iterator[set[str]]:
    """Collects the names that Python code looks up."""
    names: set[str] = set()
    kind: Any = type(os.environ)
    look_up = kind.__getitem__

    def noting(environ: object, name: str | bytes) -> Any:
        if isinstance(name, str | bytes):
            names.add(os.fsdecode(name))
        return look_up(environ, name)

    kind.__getitem__ = noting
    try:
        yield names
    finally:
        kind.__getitem__ = look_up


def late_changes(
    before: Mapping[str, str], after: Mapping[str, str], wanted: Mapping[str, str]
) -> dict[str, str | None]:
    """What the launcher has changed, and the spare's own imports have not changed alike."""
    return {
        name: wanted.get(name)
        for name in {*before, *wanted}
        if wanted.get(name) not in (before.get(name), after.get(name))
    }


def too_late(changes: Mapping[str, str | None], read: set[str], first: str) -> list[str]:
    """`first` is the first variable, through whose address a process finds its title."""
    return sorted(
        name
        for name in changes
        if name in read or name == first or not name.startswith(_SAFE_TO_SET_LATE)
    )
