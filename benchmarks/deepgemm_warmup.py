"""An FP8 DeepSeek server's start: stock, SGLang's fast warm-up and sglfix, cache empty and full.

WARMUP_FROM_EMPTY=sglfix leaves out the other two starts from an empty cache, which take minutes.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.gpu import (
    ask,
    decode_speeds,
    first_on_path,
    gpu_step_us,
    is_picked,
    one_graph_only,
    prompt,
    start,
)
from tools.models import write_config
from tools.server import FIXED, STOCK, Server

_MODES = {
    "stock": (STOCK, {}),
    "fast": (STOCK, {"SGLANG_JIT_DEEPGEMM_FAST_WARMUP": "1"}),
    "sglfix": (FIXED, {}),
    "no warm-up": (STOCK, {"SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0"}),
}


def measure(folder: Path) -> dict[str, Any]:
    model = write_config("deepseek-fp8", folder / "model")
    timed = first_on_path(Path(__file__).with_name("warmup_timer"))
    servers: dict[str, Server] = {}

    def first_token(mode: str, cache: str, running: ExitStack) -> dict[str, Any]:
        launcher, environ = _MODES[mode]
        name = f"{mode}-{'full' if (folder / cache).exists() else 'empty'}"
        times, before = folder / f"{name}.times", _kernels(folder / cache)
        times.touch()
        began = time.perf_counter()
        servers[mode] = server = start(
            launcher,
            model,
            folder / f"{name}.log",
            "--load-format=dummy",
            *one_graph_only(),
            **environ,
            **timed,
            SGLANG_DG_CACHE_DIR=str(folder / cache),
            WARMUP_TIMES=str(times),
        )
        running.enter_context(server).wait_until_ready()
        ask(server, prompt(0, 16), 1, logprobs=False)
        result = {
            "first_token_s": time.perf_counter() - began,
            "warmup_s": sum(map(float, times.read_text().split())),
            "guard": guard_actions(server) if launcher == FIXED else None,
            "new_kernels": len(_kernels(folder / cache) - before),
        }
        (folder / f"{name}.json").write_text(json.dumps(result))
        return result

    def cold(mode: str) -> dict[str, Any]:
        with ExitStack() as running:
            return first_token(mode, f"{mode}-cache".replace(" ", "-"), running)

    cold("no warm-up")  # Fills the other compilers' caches, which every later start shares.
    # Each of these two compiles on one core, so they can run together. sglfix needs all the cores.
    slow = [mode for mode in ("stock", "fast") if is_picked("WARMUP_FROM_EMPTY", mode)]
    with ThreadPoolExecutor(2) as pool:
        empty = dict(zip(slow, pool.map(cold, slow), strict=True))
    empty["sglfix"] = cold("sglfix")
    with ExitStack() as running:
        # All on the cache that sglfix filled: a kernel that it had missed would be compiled now.
        full = {
            mode: first_token(mode, "sglfix-cache", running) for mode in ("sglfix", "fast", "stock")
        }
        compared = {mode: servers[mode] for mode in ("stock", "sglfix")}
        speeds = decode_speeds(compared)
        steps = [{mode: gpu_step_us(each) for mode, each in compared.items()} for _ in range(3)]
    result = {"empty cache": empty, "full cache": full}
    return result | {"decode_tokens_per_s": speeds, "gpu_step_us": steps}


def guard_actions(server: Server) -> dict[str, int]:
    return dict(server.scheduler_status()["fixes"]["deepgemm-guard"]["actions"])


def _kernels(cache: Path) -> set[Path]:
    return set(cache.glob("cache/*"))
