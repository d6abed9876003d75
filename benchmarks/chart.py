"""Draws the README's chart."""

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
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
