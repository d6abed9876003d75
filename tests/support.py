"""Runs Python, real SGLang and simulated-GPU servers in child processes."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from sglfix.matrix.catalog import load_catalog
from tools import ROOT
from tools.environments import nearest_environment, python_for
from tools.records import Records
from tools.releases import source_of
from tools.server import FIXED, PLAIN_ARGUMENTS, Server, clean_environ, decode_graphs_only

INSIDE = ROOT / "tests" / "inside"
LIGHTEST = "0.4.6.post4"
"""The release that imports soonest, for tests that are about sglfix's runtime."""
MAIN = "0.5.12"
"""The release on which `make test` runs a fix, if the fix applies to it."""
CATALOG, RECORDS = load_catalog(), Records()
SAMPLE = ["0.4.6.post4", "0.4.7", "0.5.9", "0.5.12", "0.5.16", "1.0.1"]
"""Between them, they have every target of every fix."""
off_and_on = pytest.mark.parametrize("toggle", ["off", "auto"])


def run(*command, check=True, cwd="/", **environ):
    result = subprocess.run(
        list(map(str, command)),
        env=clean_environ(**environ),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_code(python, code, **options):
    return run(
        *(python if isinstance(python, list) else [python]), "-c", textwrap.dedent(code), **options
    )


def sglfix(*arguments, **options):
    return run(sys.executable, "-m", "sglfix", *arguments, **options)


def last_json(result):
    return json.loads(result.stdout.splitlines()[-1])


def summaries(text):
    return [line for line in text.splitlines() if "[sglfix]" in line and " on SGLang " in line]


def copy_of_targets(release, folder):
    """A site with every file that the matrix reads, to change at will."""
    modules = {
        location.split(":")[0].replace(".", "/") + ending
        for fix in CATALOG.values()
        for target in (*fix["defects"].values(), *fix["hooks"].values())
        for location in target["at"]
        for ending in (".py", "/__init__.py")
    }
    for name in ("sglang/__init__.py", *modules):
        if (source := source_of(release) / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, folder / name)
    if SpecifierSet(">=0.5.12,<=0.5.12.post1").contains(release):
        (folder / "deep_gemm").symlink_to(source_of("0.1.0", "sgl-deep-gemm") / "deep_gemm")
    return folder


def replace_in(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def slow(*values):
    """A case that is left to `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def one_quick(releases):
    quick = MAIN if MAIN in releases else releases[0]
    return [release if release == quick else slow(release) for release in releases]


def ran_on_cpu(fix, defect):
    """The releases that the record says ran on a CPU. Taking them from it keeps that true."""
    return RECORDS[fix].defects[defect].evidence.get("cpu", [])


def cpu_evidence(fix, defect):
    return one_quick(ran_on_cpu(fix, defect))


def expected_state(fix, release):
    defects = [each for each in RECORDS[fix].defects.values() if each.among([release])]
    if any(not each.not_covered for each in defects):
        return "apply"
    return "not-covered" if defects else "not-needed"


class SimulatedGpu:
    """One release on the simulated GPU, over the libraries of the nearest built environment."""

    def __init__(self, release, folder, **environ):
        self.release, self.folder = Version(release), folder
        base = nearest_environment(release)
        folders = [INSIDE, *([] if base == release else [source_of(release)])]
        self.python = python_for(base)
        self.journal = folder / "journal.jsonl"
        self.journal.touch()
        self.environ = {
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "SIMULATED_GPU_JOURNAL": str(self.journal),
            "SGLANG_USE_CPU_ENGINE": "1",
            "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
            **environ,
        }

    @contextmanager
    def serving(self, model, batch_sizes, *arguments):
        graphs = decode_graphs_only(str(self.release), batch_sizes) if batch_sizes else []
        command = [self.python, *FIXED, f"--model-path={model}", *PLAIN_ARGUMENTS, *graphs]
        command += ["--device=cuda", "--disable-overlap-schedule", *arguments]
        with Server(command, self.folder / "server.log", **self.environ) as server:
            server.wait_until_ready()
            yield server

    def scenario(self, *arguments):
        return last_json(run(self.python, INSIDE / "scenarios.py", *arguments, **self.environ))

    def take_events(self):
        events = [json.loads(line) for line in self.journal.read_text().splitlines()]
        self.journal.write_text("")
        return events


def with_deepgemm(release, folder, **environ):
    """A simulated GPU with the stand-ins for DeepGEMM and nvcc."""
    (folder / "nvcc.log").touch()
    (folder / "tmp").mkdir()
    gpu = SimulatedGpu(
        release,
        folder,
        CUDA_HOME=str(INSIDE / "jit"),
        NVCC_LOG=str(folder / "nvcc.log"),
        SGLANG_DG_CACHE_DIR=str(folder / "dg"),
        TMPDIR=str(folder / "tmp"),
        **environ,
    )
    gpu.environ["PYTHONPATH"] += f"{os.pathsep}{INSIDE / 'jit'}"
    return gpu


def of_kind(events, kind):
    return [event for event in events if event["event"] == kind]


def family(python, *arguments, **environ):
    """Runs a program that calls `family.descend`, and returns each process's report."""
    programs = str(ROOT / "tests" / "programs")
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, [environ.get("PYTHONPATH"), programs]))
    result = run(python, *arguments, **environ)
    reports = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    return reports, result.stderr


def require_gpu():
    if not shutil.which("nvidia-smi") or subprocess.run(["nvidia-smi", "-L"]).returncode:
        pytest.skip("no NVIDIA GPU")
