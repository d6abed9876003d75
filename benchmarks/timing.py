"""Times a whole command, as its user waits for it, and compares rounds of two servers."""

import random
import statistics
import subprocess
import timeit
from collections.abc import Sequence
from pathlib import Path

from tools.server import clean_environ

_RUNS = 11


def median_ms(*command: str | Path, status: int = 0, **environ: str) -> int:
    def run() -> None:
        result = subprocess.run(command, env=clean_environ(**environ), capture_output=True)
        if result.returncode != status:
            raise RuntimeError(f"{command} exited with {result.returncode}: {result.stderr!r}")

    return round(statistics.median(timeit.repeat(run, number=1, repeat=_RUNS)) * 1000)


def compare_rounds(stock: Sequence[float], sglfix: Sequence[float]) -> dict[str, object]:
    """The median over pairs of rounds, with its 95% bootstrap interval."""
    added = [100 * (ours / its - 1) for its, ours in zip(stock, sglfix, strict=True)]
    draw = random.Random(0)
    medians = [statistics.median(draw.choices(added, k=len(added))) for _ in range(2000)]
    low, *_, high = statistics.quantiles(medians, n=40)
    return {
        "stock": round(statistics.median(stock), 3),
        "sglfix": round(statistics.median(sglfix), 3),
        "percent_added": round(statistics.median(added), 2),
        "interval": [round(low, 2), round(high, 2)],
    }
