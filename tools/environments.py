"""Builds a virtual environment for an SGLang release: its own pins, less the GPU libraries."""

import hashlib
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import uv

from tools.releases import CACHE
from tools import ROOT

NEWEST = "1.0.1"
_LEFT_OUT = Path(__file__).with_name("left-out-on-cpu.txt")
# Ray is for a test. SGLang imports the others, which it gets through packages left out here.
_ADDED = ("ray", "dill", "pandas", "setuptools")
_STAND_INS = Path(__file__).with_name("kernel_stand_ins.py")

# What a release leaves unpinned is resolved as of a date, so that it works as it did then.
_RECIPES = {
    "0.4.6.post4": ("sglang[srt]==0.4.6.post4", "2025-05-20"),
    "0.5.12": ("sglang==0.5.12", "2026-05-20"),
    NEWEST: (f"sglang=={NEWEST}", "2027-01-01"),
}


def run_uv(*arguments: str | Path) -> None:
    subprocess.run([uv.find_uv_bin(), "--quiet", *arguments], check=True)


@cache
def python_for(release: str) -> Path:
    """The interpreter of that release's environment, in which this checkout is installed."""
    requirement, date = _RECIPES[release]
    recipe = repr((requirement, date, _ADDED, sys.version, _LEFT_OUT.read_text()))
    folder = CACHE / "environments" / f"{release}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    python, finished = folder / "bin" / "python", folder / "finished"
    install = ("pip", "install", "--python", python)
    if not finished.exists():
        print(f"Installing SGLang {release} in {folder} (several GB, once)", file=sys.stderr)
        run_uv("venv", "--clear", "--python", sys.executable, folder)
        pins = ("--excludes", _LEFT_OUT, "--exclude-newer", date, "--prerelease", "if-necessary")
        run_uv(*install, *pins, requirement, *_ADDED)
        finished.touch()
    run_uv(*install, "--editable", ROOT)
    (site,) = folder.glob("lib/python*/site-packages")
    shutil.copy(_STAND_INS, site)
    (site / "kernel_stand_ins.pth").write_text("import kernel_stand_ins\n")
    return python
