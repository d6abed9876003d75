"""Draws the manual's charts."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_LABELS = {"sglfix": "sglfix", "fast": "SGLang, fast warm-up", "stock": "SGLang"}


def draw_warmup(starts: dict[str, dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(8, 1.9), layout="constrained")
    panels = figure.subplots(1, len(starts), sharey=True, squeeze=False)[0]
    for axes, (cache, modes) in zip(panels, starts.items(), strict=True):
        seconds = [modes[mode]["warmup_s"] for mode in _LABELS]
        bars = axes.barh(list(_LABELS.values()), seconds, color=["#1a7f5a", "#9aa3ad", "#9aa3ad"])
        axes.bar_label(bars, [f"{each:.3g} s" for each in seconds], padding=3)
        axes.set(title=f"DeepGEMM warm-up, {cache}", xticks=[], xlim=(0, max(seconds) * 1.2))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    _save(figure, path)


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
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
