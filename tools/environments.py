"""Builds a virtual environment for an SGLang release: its own pins, less the GPU libraries."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import uv

from tools.releases import CACHE

ROOT = Path(__file__).parents[1]
NEWEST = "1.0.1"
_LEFT_OUT = Path(__file__).with_name("left-out-on-cpu.txt")
_STAND_INS = Path(__file__).with_name("kernel_stand_ins.py")

# What a release leaves unpinned is resolved as of a date, so that it works as it did then.
_RECIPES = {
    "0.4.6.post4": ("sglang[srt]==0.4.6.post4", "2025-05-20"),
    "0.5.12": ("sglang==0.5.12", "2026-05-20"),
    NEWEST: (f"sglang=={NEWEST}", "2027-01-01"),
}


def run_uv(*arguments: str | Path) -> None:
    subprocess.run([uv.find_uv_bin(), "--quiet", *arguments], check=True)


def python_for(release: str) -> Path:
    """The interpreter of that release's environment, in which this checkout is installed."""
    requirement, date = _RECIPES[release]
    inputs = [_LEFT_OUT, ROOT / "pyproject.toml", ROOT / "sglfix.pth"]
    recipe = repr((requirement, date, ROOT, sys.version, [path.read_text() for path in inputs]))
    folder = CACHE / "environments" / f"{release}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    python, finished = folder / "bin" / "python", folder / "finished"
    if not finished.exists():
        print(f"Installing SGLang {release} in {folder} (several GB, once)", file=sys.stderr)
        run_uv("venv", "--clear", "--python", sys.executable, folder)
        install = ("pip", "install", "--python", python)
        pins = ("--excludes", _LEFT_OUT, "--exclude-newer", date, "--prerelease", "if-necessary")
        run_uv(*install, *pins, requirement, "ray", "setuptools")
        run_uv(*install, "--editable", ROOT)
        finished.touch()
    (site,) = folder.glob("lib/python*/site-packages")
    shutil.copy(_STAND_INS, site)
    (site / "kernel_stand_ins.pth").write_text("import kernel_stand_ins\n")
    return python


def clean_environ(**extra: str) -> dict[str, str]:
    """This process's environment, without whatever importing sglfix here has put in it."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if "SGLFIX" not in name.upper() and name != "PYTHONDONTWRITEBYTECODE"
    }
    folders = kept.get("PYTHONPATH", "").split(os.pathsep)
    kept["PYTHONPATH"] = os.pathsep.join(f for f in folders if not f.endswith("runtime/boot"))
    return kept | extra
