"""Llama, updated from disk with `recapture_cuda_graph`, between two checkpoints in turn."""

import statistics
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import requests

from benchmarks.gpu import ask, flush_cache, gpu_memory_mib, logprob_gap, prompt, start
from tools.models import checkpoint
from tools.server import FIXED, STOCK, Server

_DRAFT = (
    "--cuda-graph-max-bs=8",
    "--disable-piecewise-cuda-graph",
    "--speculative-algorithm=STANDALONE",
    "--speculative-num-steps=2",
    "--speculative-eagle-topk=1",
    "--speculative-num-draft-tokens=3",
)
# Prefill graphs stay on, as by default, since they share input buffers with the decode graphs.
_GRAPHS = ("--cuda-graph-max-bs=160", "--piecewise-cuda-graph-tokens", "16", "256")


def measure(folder: Path) -> dict[str, Any]:
    models = [checkpoint("llama", folder, seed) for seed in (0, 1)]
    draft = (*_DRAFT, f"--speculative-draft-model-path={models[0]}")
    with (
        start(STOCK, models[0], folder / "stock.log", *_GRAPHS) as stock,
        start(FIXED, models[0], folder / "sglfix.log", *_GRAPHS) as fixed,
        start(STOCK, models[0], folder / "stock-draft.log", *draft) as stock_draft,
        start(FIXED, models[0], folder / "sglfix-draft.log", *draft) as fixed_draft,
    ):
        for server in (stock, fixed, stock_draft, fixed_draft):
            server.wait_until_ready()
        with suppress(requests.ConnectionError):
            _update(stock_draft, models[1])
        return {
            "stock": _alternate(stock, models, 8) | _cache_damage(stock, models[0]),
            "sglfix": _alternate(fixed, models, 30) | _cache_damage(fixed, models[0]),
            "stock_with_draft_dies": "This should not happen" in stock_draft.output(),
            "sglfix_with_draft": _alternate(fixed_draft, models, 8),
            "actions": fixed.scheduler_status()["fixes"]["graph-eviction"]["actions"],
        }


def _update(server: Server, model: Path, **options: bool) -> float:
    began = time.perf_counter()
    server.post(
        "/update_weights_from_disk", model_path=str(model), recapture_cuda_graph=True, **options
    )
    return time.perf_counter() - began


def _alternate(server: Server, models: list[Path], updates: int) -> dict[str, Any]:
    served, memory, seconds = [], [], []
    for count in range(updates + 1):
        if count:
            seconds.append(_update(server, models[count % 2]))
        served.append(ask(server, prompt(0, 8), 8, logprobs=False).tokens)
        memory.append(gpu_memory_mib(server))
    return {
        "updates": updates,
        "memory_mib": memory,
        "growth_mib_each": (memory[-1] - memory[0]) / updates,
        "median_update_s": statistics.median(seconds),
        "served": served,
    }


def _cache_damage(server: Server, model: Path) -> dict[str, float]:
    """Loads the same weights again and keeps the cache: a cached prompt must read as it did."""
    cached, readings = prompt(1, 250), []
    for recapture in (False, True):
        ask(server, cached, 1)
        if recapture:
            _update(server, model, flush_cache=False)
        readings.append(ask(server, cached + prompt(2, 4), 8))
        flush_cache(server)
    return {"kv_cache_logprob_gap": logprob_gap(*readings)}
