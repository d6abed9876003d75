"""An FP8 DeepSeek server under concurrent requests: stock, each group of fixes, and all."""

import importlib.metadata
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu import Reply, ask, compare, prompt, start
from sglfix.matrix.catalog import load_catalog
from sglfix.settings import toggle_variable
from tools.models import checkpoint
from tools.records import Records
from tools.server import FIXED, STOCK, Server, StartError, decode_graphs_only

CLIENTS, REQUESTS = 16, 96
_NEW_TOKENS = 32
_PROMPT_LENGTHS = (4, 16, 61, 130, 257, 700)
_EXIT_TIMEOUT_S = 30
_COMPILED_WITH_RECORDER = (
    "--enable-torch-compile",
    "--torch-compile-max-bs=1",
    "--expert-distribution-recorder-mode=stat",
)


def measure(folder: Path) -> dict[str, Any]:
    lanes = {"stock": [], "all": list(load_catalog()), **fixes_by_group()}
    model = checkpoint("deepseek-fp8", folder)
    with ExitStack() as stack, ThreadPoolExecutor(len(lanes)) as pool:
        servers = {name: stack.enter_context(_serve(model, name, on)) for name, on in lanes.items()}
        reference = pool.submit(_replies, servers.pop("stock"))

        def exercise(name: str) -> dict[str, Any]:
            server, reloaded = servers[name], model if "graph-eviction" in lanes[name] else None
            try:
                result = compare(_replies(server, reloaded), reference.result())
                result |= {"fixes": _fixes_in_use(server), "left": _left_after_sigterm(server)}
            except (StartError, OSError) as error:
                result = {"error": str(error)[-2000:]}
            (folder / f"{name}.json").write_text(json.dumps(result))
            return result

        return {"servers": dict(zip(servers, pool.map(exercise, servers), strict=True))}


def fixes_by_group() -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, record in Records().items():
        groups.setdefault(record.group or name, []).append(name)
    return groups


def _serve(model: Path, name: str, fixes: list[str]) -> Server:
    return start(
        FIXED if fixes else STOCK,
        model,
        model.with_name(f"{name}.log"),
        *decode_graphs_only(importlib.metadata.version("sglang"), 8),
        *(_COMPILED_WITH_RECORDER if "capture-state" in fixes else ()),
        **{toggle_variable(fix): "off" for fix in load_catalog() if fix not in fixes},
        SGLANG_DG_CACHE_DIR=str(model.with_name("kernels")),
        # The stock sweep takes minutes. The other servers find these kernels in the shared cache.
        SGLANG_JIT_DEEPGEMM_PRECOMPILE=str(int("deepgemm-warmup" in fixes)),
    )


def _replies(server: Server, reloaded: Path | None = None) -> list[Reply]:
    def request(number: int) -> Reply:
        if reloaded and number == REQUESTS // 2:
            options = {"recapture_cuda_graph": True, "flush_cache": False}
            server.post("/update_weights_from_disk", model_path=str(reloaded), **options)
        length = _PROMPT_LENGTHS[number % len(_PROMPT_LENGTHS)]
        return ask(server, prompt(number, length), _NEW_TOKENS)

    server.wait_until_ready()
    alone = request(1)
    with ThreadPoolExecutor(CLIENTS) as clients:
        return [alone, *clients.map(request, range(2, REQUESTS + 1))]


def _fixes_in_use(server: Server) -> dict[str, dict[str, int]]:
    fixes = server.scheduler_status()["fixes"]
    return {name: fix["actions"] for name, fix in fixes.items() if fix["state"] != "off"}


def _left_after_sigterm(server: Server) -> int:
    launcher = psutil.Process(server.process.pid)
    processes = [launcher, *launcher.children(recursive=True)]
    launcher.terminate()
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    while (left := sum(map(_is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.2)
    return left


def _is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
