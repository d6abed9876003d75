"""Llama, updated from disk with `recapture_cuda_graph`, between two checkpoints in turn."""

import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu import ask, flush_cache, gpu_memory_mib, logprob_gap, prompt, start
from tools.models import checkpoint
from tools.server import FIXED, STOCK, Server

_UPDATES = {"stock": 8, "sglfix": 30}
# Prefill graphs stay on, as by default, since they share input buffers with the decode graphs.
_GRAPHS = ("--cuda-graph-max-bs=160", "--piecewise-cuda-graph-tokens", "16", "256")


def measure(folder: Path) -> dict[str, Any]:
    models = [checkpoint("llama", folder, seed) for seed in (0, 1)]
    with (
        start(STOCK, models[0], folder / "stock.log", *_GRAPHS) as stock,
        start(FIXED, models[0], folder / "sglfix.log", *_GRAPHS) as fixed,
    ):
        stock.wait_until_ready()
        fixed.wait_until_ready()
        servers = {"stock": stock, "sglfix": fixed}
        results = {name: exercise(each, models, _UPDATES[name]) for name, each in servers.items()}
        return results | {"actions": fixed.scheduler_status()["fixes"]["graph-eviction"]["actions"]}


def exercise(server: Server, models: list[Path], updates: int) -> dict[str, Any]:
    def update(model: Path, **options: bool) -> float:
        began = time.perf_counter()
        server.post(
            "/update_weights_from_disk", model_path=str(model), recapture_cuda_graph=True, **options
        )
        return time.perf_counter() - began

    served = [ask(server, prompt(0, 8), 8).tokens]
    memory, seconds = [gpu_memory_mib(server)], []
    for count in range(1, updates + 1):
        seconds.append(update(models[count % 2]))
        served.append(ask(server, prompt(0, 8), 8).tokens)
        memory.append(gpu_memory_mib(server))

    # The same weights again, keeping the cache: a cached prompt must read as it did before.
    cached, readings = prompt(1, 250), []
    for recapture in (False, True):
        ask(server, cached, 1)
        if recapture:
            update(models[updates % 2], flush_cache=False)
        readings.append(ask(server, cached + prompt(2, 4), 8))
        flush_cache(server)
    return {
        "updates": updates,
        "memory_mib": memory,
        "growth_mib_each": (memory[-1] - memory[0]) / updates,
        "median_update_s": statistics.median(seconds),
        "served": served,
        "kv_cache_logprob_gap": logprob_gap(*readings),
    }
