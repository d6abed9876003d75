"""A whole start on the GPU, from launch to first token, of a model with Llama-8B's shape.

START_CASES picks cases by a regular expression. Nothing else may run on the GPU.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.chart import draw_phases
from benchmarks.gpu import ask, await_idle_gpu, gpu_memory_mib, is_picked, prompt
from benchmarks.timed_start import await_lines, durations, median_start, only_llama
from sglfix.matrix.locate import find_install
from tools import ROOT
from tools.cpu_server import add_tokenizer
from tools.models import checkpoint
from tools.server import FIXED, STOCK, Server, StartError, clean_environ

ENDS = {
    "launcher's imports": "server_args=",
    "worker's imports": "Load weight begin",
    "model and weights": "Load weight end",
    "decode graphs": "Capture cuda graph end",
    "prefill graphs": "Capture piecewise CUDA graph end",
    "server and warm-up": "ready to roll",
}
_NO_PREFILL_GRAPHS = ("--disable-piecewise-cuda-graph", "--skip-server-warmup")
_MODES = {
    "stock": STOCK,
    "best settings": (*STOCK, *_NO_PREFILL_GRAPHS),
    "best settings, fastsafetensors": (
        *STOCK,
        *_NO_PREFILL_GRAPHS,
        "--load-format=fastsafetensors",
    ),
    "sglfix": FIXED,
}
_CHARTED = ("stock", "best settings", "sglfix")
_WARM_ROUNDS = 3
_BACKENDS = ("--attention-backend=triton", "--sampling-backend=pytorch")


def measure(folder: Path) -> dict[str, Any]:
    starts = Starts(add_tokenizer(checkpoint("llama-8b", folder)), folder)
    cases = {
        "warm caches": starts.from_warm_caches,
        "new node": starts.on_a_new_node,
        "weights on disk": starts.from_disk,
    }
    # These starts fill the caches for the rest.
    result = {"empty caches": {mode: starts.run(mode, "empty") for mode in ("sglfix", "stock")}}
    result |= {name: case() for name, case in cases.items() if is_picked("START_CASES", name)}
    rows: dict[str, Any] = {
        case: {mode: result[case][mode]["phases"] for mode in _CHARTED if mode in result[case]}
        for case in ("warm caches", "empty caches")
        if case in result
    }
    draw_phases(rows, "From launch to first token, Llama-8B's shape", folder / "whole-start.svg")
    return result


class Starts:
    """Stock and sglfix each have a home folder, with every cache in it: bytecode too."""

    def __init__(self, model: Path, folder: Path) -> None:
        self._model, self._folder = model, folder

    def from_warm_caches(self) -> dict[str, Any]:
        """The median of starts in turn. The optional loader, far behind, gets one."""
        rounds = [{mode: self.run(mode, "warm") for mode in _CHARTED} for _ in range(_WARM_ROUNDS)]
        medians = {mode: _median([each[mode] for each in rounds]) for mode in _CHARTED}
        return {mode: medians.get(mode) or self.run(mode, "warm") for mode in _MODES}

    def on_a_new_node(self) -> dict[str, Any]:
        self._cache("save")
        shutil.rmtree(self._environ("sglfix")["HOME"])
        return {"cache_load_s": self._cache("load"), "sglfix": self.run("sglfix", "new-node")}

    def from_disk(self) -> dict[str, Any]:
        starts = {}
        for mode in list(_MODES)[1:]:
            for path in self._model.glob("*.safetensors"):
                with path.open("rb") as file:
                    os.fdatasync(file)
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            starts[mode] = self.run(mode, "disk")
        return starts

    def run(self, mode: str, case: str) -> dict[str, Any]:
        name = re.sub(r"\W+", "-", f"{case}-{mode}")
        command = [sys.executable, *_MODES[mode], f"--model-path={self._model}", *_BACKENDS]
        await_idle_gpu()
        began = time.perf_counter()
        with Server(command, self._folder / f"{name}.log", **self._environ(mode)) as server:
            try:
                reached = await_lines(server, began, ENDS)
            except StartError as error:
                if mode in _CHARTED:
                    raise
                return {"error": str(error)[-1000:]}  # The optional loader may not be installed.
            reply = ask(server, prompt(0, 300), 1)
            result = {"phases": durations(reached, began), "logprobs": reply.logprobs}
            result |= _resources(server)
        print(name, json.dumps(result), file=sys.stderr, flush=True)
        return result

    def _cache(self, action: str) -> float:
        command = [sys.executable, "-m", "sglfix", "cache", action, f"{self._folder}/caches.zip"]
        began = time.perf_counter()
        environ = clean_environ(**self._environ("sglfix"))
        subprocess.run(command, env=environ, cwd=ROOT, check=True, stdout=sys.stderr)
        return round(time.perf_counter() - began, 2)

    def _environ(self, mode: str) -> dict[str, str]:
        home = self._folder / ("sglfix-home" if mode == "sglfix" else "stock-home")
        environ = {
            "HOME": str(home),
            "XDG_CACHE_HOME": str(home / ".cache"),
            "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
            "PYTHONPYCACHEPREFIX": str(home / "bytecode"),
        }
        return environ | (only_llama(find_install().package) if "best" in mode else {})


def _median(starts: list[dict[str, Any]]) -> dict[str, Any]:
    def total(start: dict[str, Any]) -> float:
        return float(start["phases"]["total"])

    return median_start(starts, total) | {"totals": list(map(total, starts))}


def _resources(server: Server) -> dict[str, Any]:
    launcher = psutil.Process(server.process.pid)
    processes = [launcher, *launcher.children(recursive=True)]
    return {
        "kv_tokens": int(re.findall(r"max_total_num_tokens=(\d+)", server.output())[0]),
        "gpu_mib": gpu_memory_mib(server),
        "host_mib": sum(each.memory_full_info().pss for each in processes) >> 20,
    }
