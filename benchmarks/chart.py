"""Draws the phases of several starts."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def draw_phases(starts: dict[str, dict[str, dict[str, float]]], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    rows = {f"{case}, {mode}": each for case in starts for mode, each in starts[case].items()}
    ends = [0.0] * len(rows)
    for phase in [name for name in next(iter(rows.values())) if name != "total"]:
        seconds = [each[phase] for each in rows.values()]
        bars = axes.barh(list(rows), seconds, left=ends, label=phase)
        ends = [end + more for end, more in zip(ends, seconds, strict=True)]
    axes.bar_label(bars, [f"{each['total']:.1f} s" for each in rows.values()], padding=3)
    axes.set(title=title, xticks=[])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
