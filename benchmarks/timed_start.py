"""Times a start's phases. Stock prints no times, so every mode is timed by when lines appear."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from tools.server import Server

Phases = dict[str, float]
Start = TypeVar("Start")


def await_lines(server: Server, began: float, ends: Mapping[str, str]) -> Phases:
    """Seconds from launch to each phase's last line. A phase that is skipped takes no time."""
    seen: Phases = {}

    def look(output: str) -> None:
        now = time.perf_counter() - began
        seen.update({name: now for name in ends.keys() - seen.keys() if ends[name] in output})

    server.wait_until_ready(watch=look)
    reached = 0.0
    return {name: (reached := max(reached, seen.get(name, 0))) for name in ends}


def durations(reached: Phases, began: float) -> Phases:
    """Call at the first token."""
    ends = reached | {"first token": time.perf_counter() - began}
    spans = zip(ends, [0, *ends.values()], strict=False)
    phases = {name: round(ends[name] - start, 2) for name, start in spans}
    return phases | {"total": round(ends["first token"], 2)}


def median_start(starts: list[Start], total: Callable[[Start], float]) -> Start:
    """A real start, so that its phases add up."""
    return sorted(starts, key=total)[(len(starts) - 1) // 2]


def only_llama(package: Path) -> dict[str, str]:
    """The variable with which SGLang's registry imports no other model."""
    others = [each.stem for each in package.glob("srt/models/*.py") if each.stem != "llama"]
    return {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(others)}
