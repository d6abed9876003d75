"""Builds a virtual environment for an SGLang release: its own pins, less the GPU libraries."""

import hashlib
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from packaging.version import Version

from tools import ROOT
from tools.releases import CACHE, only_writer_of

NEWEST = "1.0.1"
# The libraries that these releases pin have no builds for later Pythons.
_PYTHONS = ">=3.11,<3.13"
_LEFT_OUT = Path(__file__).with_name("left-out-on-cpu.txt")
# Ray is for a test. Some release imports each of the others without requiring it here.
_ADDED = ("ray", "dill", "msgspec", "orjson", "pandas", "setuptools")
_STAND_INS = Path(__file__).with_name("kernel_stand_ins.py")

# What a release leaves unpinned is resolved as of a date, so that it works as it did then.
_RECIPES = {
    "0.4.6.post4": ("sglang[srt]==0.4.6.post4", "2025-05-20"),
    "0.5.12": ("sglang==0.5.12", "2026-05-20"),
    NEWEST: (f"sglang=={NEWEST}", "2027-01-01"),
}
# 0.5.18 and 0.5.19 register a model that the newest environment's transformers already has.
_FIRST_RELEASES = {NEWEST: "0.5.20", "0.5.12": "0.5.0", "0.4.6.post4": "0"}


def nearest_environment(release: str) -> str:
    """The built environment over whose libraries that release's source runs."""
    return next(
        base for base, first in _FIRST_RELEASES.items() if Version(release) >= Version(first)
    )


def run_uv(*arguments: str | Path) -> None:
    """Prefers the system's Python, as SGLang's images do. pyenv's builds are half as fast."""
    import uv  # A GPU host imports this module, builds no environment, and may lack uv.

    environ = os.environ | {"PATH": os.defpath + os.pathsep + os.environ["PATH"]}
    subprocess.run([uv.find_uv_bin(), "--quiet", *arguments], env=environ, check=True)


@cache
def python_for(release: str) -> Path:
    """The interpreter of that release's environment, in which this checkout is installed."""
    requirement, date = _RECIPES[release]
    recipe = repr((requirement, date, _ADDED, _PYTHONS, _LEFT_OUT.read_text()))
    folder = CACHE / "environments" / f"{release}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    with only_writer_of(folder):
        if not (folder / "finished").exists():
            print(f"Installing SGLang {release} in {folder} (several GB, once)", file=sys.stderr)
            run_uv("venv", "--clear", "--no-project", "--python", _PYTHONS, folder)
            pins = ("--excludes", _LEFT_OUT, "--exclude-newer", date)
            run_uv("pip", "install", "--python", folder, *pins, requirement, *_ADDED)
            (folder / "finished").touch()
        _install_checkout(folder)
    return folder / "bin" / "python"


def _install_checkout(folder: Path) -> None:
    """Only after a change, since other tests may be running in this environment."""
    copied = (ROOT / "pyproject.toml", ROOT / "sglfix.pth", _STAND_INS)
    checkout = repr((ROOT, [path.read_text() for path in copied]))
    if (folder / "finished").read_text() != checkout:
        run_uv("pip", "install", "--python", folder, "--reinstall-package=sglfix", "-e", ROOT)
        (site,) = folder.glob("lib/python*/site-packages")
        shutil.copy(_STAND_INS, site)
        (site / "kernel_stand_ins.pth").write_text("import kernel_stand_ins\n")
        (folder / "finished").write_text(checkout)
