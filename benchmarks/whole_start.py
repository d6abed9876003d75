"""A whole start on the GPU, from launch to first token, of a model with Llama-8B's shape.

START_CASES picks cases by a regular expression. Nothing else may run on the GPU.
"""

import importlib.util
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks.chart import draw_phases
from benchmarks.gpu import ask, await_idle_gpu, gpu_memory_mib, prompt
from benchmarks.timed_start import await_lines, durations, only_llama
from tools import ROOT
from tools.cpu_server import add_tokenizer
from tools.models import checkpoint
from tools.server import FIXED, STOCK, Server, clean_environ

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
_CLIENTS, _ROUNDS = 256, 5


def measure(folder: Path) -> dict[str, Any]:
    starts = Starts(add_tokenizer(checkpoint("llama-8b", folder)), folder)
    cases = {
        "empty caches": starts.from_empty_caches,
        "warm caches": starts.from_warm_caches,
        "new node": starts.on_a_new_node,
        "weights on disk": starts.from_disk,
    }
    result: dict[str, Any] = {}
    for name, case in cases.items():
        if re.search(os.environ.get("START_CASES", ""), name):
            result[name] = case()
    if charted := {name: result[name] for name in list(cases)[1::-1] if name in result}:
        rows = {c: {m: each["phases"] for m, each in charted[c].items()} for c in charted}
        draw_phases(rows, "From launch to first token, Llama-8B", folder / "whole-start.svg")
    return result


class Starts:
    def __init__(self, model: Path, folder: Path) -> None:
        self._model, self._folder = model, folder
        self._archive = folder / "caches.zip"

    def from_empty_caches(self) -> dict[str, Any]:
        starts = {}
        for mode in ("stock", "sglfix"):
            self._empty_home()
            starts[mode] = self._start(mode, "empty")
        return starts

    def from_warm_caches(self) -> dict[str, Any]:
        # What only stock compiles or imports must be in the caches too.
        self._start("stock", "filling")
        return {mode: self._start(mode, "warm", steady="best" not in mode) for mode in _MODES}

    def on_a_new_node(self) -> dict[str, Any]:
        """It has the archive of the starts before it, and no bytecode."""
        if not self._home().exists():
            self._start("sglfix", "filling")
        self._cache("save")
        self._empty_home()
        seconds = self._cache("load")
        return {"sglfix": self._start("sglfix", "new-node"), "cache_load_s": seconds}

    def from_disk(self) -> dict[str, Any]:
        starts = {}
        for mode in list(_MODES)[1:]:
            for path in self._model.glob("*.safetensors"):
                with path.open("rb") as file:
                    os.fdatasync(file)
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            starts[mode] = self._start(mode, "disk")
        return starts

    def _start(self, mode: str, case: str, steady: bool = False) -> dict[str, Any]:
        name = re.sub(r"\W+", "-", f"{case}-{mode}")
        with self._launched(mode, self._folder / f"{name}.log") as (server, began):
            reached = await_lines(server, began, ENDS)
            reply = ask(server, prompt(0, 300), 1)
            result = {"phases": durations(reached, began), "logprobs": reply.logprobs}
            result |= _resources(server) | (_steady_speeds(server) if steady else {})
        print(name, json.dumps(result), file=sys.stderr, flush=True)
        return result

    @contextmanager
    def _launched(self, mode: str, log: Path) -> Iterator[tuple[Server, float]]:
        command = [sys.executable, *_MODES[mode], f"--model-path={self._model}"]
        environ = self._environ()
        if "best" in mode:
            spec = importlib.util.find_spec("sglang")
            assert spec and spec.origin
            environ |= only_llama(Path(spec.origin).parent)
        await_idle_gpu()
        began = time.perf_counter()
        with Server([*command, "--attention-backend=triton"], log, **environ) as server:
            yield server, began

    def _cache(self, action: str) -> float:
        command = [sys.executable, "-m", "sglfix", "cache", action, str(self._archive)]
        began = time.perf_counter()
        environ = clean_environ(**self._environ())
        subprocess.run(command, env=environ, cwd=ROOT, check=True, stdout=sys.stderr)
        return round(time.perf_counter() - began, 2)

    def _home(self) -> Path:
        return self._folder / "home"

    def _empty_home(self) -> None:
        shutil.rmtree(self._home(), ignore_errors=True)

    def _environ(self) -> dict[str, str]:
        """Every cache is under this home, Python's bytecode too."""
        home = self._home()
        return {
            "HOME": str(home),
            "XDG_CACHE_HOME": str(home / ".cache"),
            "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
            "PYTHONPYCACHEPREFIX": str(home / "bytecode"),
        }


def _resources(server: Server) -> dict[str, Any]:
    launcher = psutil.Process(server.process.pid)
    processes = [launcher, *launcher.children(recursive=True)]
    return {
        "kv_tokens": int(re.findall(r"max_total_num_tokens=(\d+)", server.output())[0]),
        "gpu_mib": gpu_memory_mib(server),
        "host_mib": sum(each.memory_full_info().pss for each in processes) >> 20,
    }


def _steady_speeds(server: Server) -> dict[str, Any]:
    """Tokens a second in each round. No prompt is sent twice, so none is in the prefix cache."""
    seeds = iter(range(1, 10**6))

    def speed(clients: int, length: int, new_tokens: int, batch: int = 1) -> list[int]:
        def send(prompts: list[list[int]]) -> None:
            server.generate(new_tokens, input_ids=prompts)

        speeds = []
        with ThreadPoolExecutor(clients) as pool:
            for _ in range(_ROUNDS):
                work = [[prompt(next(seeds), length) for _ in range(batch)] for _ in range(clients)]
                began = time.perf_counter()
                list(pool.map(send, work))
                tokens = clients * batch * max(length, new_tokens)
                speeds.append(round(tokens / (time.perf_counter() - began)))
        return speeds

    rounds = {
        "prefill": speed(1, 8000, 1, batch=2),
        "short prefill": speed(1, 200, 1),
        "decode": speed(1, 16, 64),
        "decode, 256 clients": speed(_CLIENTS, 16, 128),
    }
    medians = {name: statistics.median(each) for name, each in rounds.items()}
    return {"tokens_per_s": medians, "rounds": rounds}
