"""Stock servers parked and restored: against a restart, over and over, under traffic, and killed.

CHECKPOINT_PARTS picks parts, such as `restart,large`. Nothing else runs on the GPU while `restart`
and `large` are timed. The other parts run side by side, on a server each.
"""

import importlib.metadata
import json
import os
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.checkpoint_trials import finish, survives_kill, tokens, under_traffic
from benchmarks.gpu import (
    ask,
    await_idle_gpu,
    flush_cache,
    gpu_memory_mib,
    logprob_gap,
    nvidia_smi,
    prompt,
)
from sglfix.checkpoint.api import TIMEOUT_S
from sglfix.checkpoint.client import Client
from sglfix.checkpoint.journal import journal_path
from tools.models import checkpoint, write_config
from tools.server import PLAIN_ARGUMENTS, STOCK, Server, StartError, decode_graphs_only

PARTS = ("restart", "cycles", "traffic", "kills", "worker-kills", "large")
ON_REQUEST = ("driver-kills",)
"""Kills the worker in the middle of a driver call, of which NVIDIA promises nothing."""
CYCLES = 20
_TIMED_CYCLES = 3
_LONG_TOKENS = 3500
_DRIVER_STEPS = ("locking", "copying", "unlocking")
_POOL_LIMITS = ("--max-total-tokens", "--mem-fraction-static")


class Results:
    """Saves each part as it ends, so that a failure or a time limit loses only the rest."""

    def __init__(self, path: Path) -> None:
        self.wanted = os.environ.get("CHECKPOINT_PARTS", ",".join(PARTS)).split(",")
        if unknown := set(self.wanted) - {*PARTS, *ON_REQUEST}:
            raise SystemExit(f"CHECKPOINT_PARTS has {unknown}: choose from {PARTS + ON_REQUEST}")
        self.parts: dict[str, Any] = {}
        self._path, self._lock, self._began = path, threading.Lock(), time.monotonic()

    def wants(self, *parts: str) -> bool:
        return any(part in self.wanted for part in parts)

    def run(self, name: str, part: Callable[..., dict[str, Any]], *arguments: object) -> None:
        """A name is a part's, with a variant after a colon."""
        if not self.wants(name.partition(":")[0]):
            return
        try:
            result = part(*arguments)
        except Exception:
            result = {"error": traceback.format_exc()[-3000:]}
        with self._lock:
            self.parts[name] = result | {"ended_at_s": round(time.monotonic() - self._began)}
            self._path.write_text(json.dumps(self.parts))
        print(name, json.dumps(self.parts[name])[:300], file=sys.stderr, flush=True)


def measure(folder: Path) -> dict[str, Any]:
    results = Results(folder / "checkpoint.json")
    with ExitStack() as stack:
        models = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        small = write_config("llama", models / "llama-0")

        def serve(name: str, model: Path, *arguments: str) -> Server:
            return stack.enter_context(_start(model, folder / f"{name}.log", *arguments))

        def serve_large() -> Server:
            default_pool = [each for each in PLAIN_ARGUMENTS if not each.startswith(_POOL_LIMITS)]
            model = models / "llama-8b-0"
            return serve("large", model, *default_pool, "--enable-memory-saver")

        def serve_releasing(name: str, *parts: str) -> Server | None:
            # A pool of 11 GiB, since a small one is copied and not released.
            arguments = *PLAIN_ARGUMENTS, "--max-total-tokens=700000", "--enable-memory-saver"
            if not results.wants(*parts):
                return None
            server = serve(name, small, *arguments)
            # SGLang would count a neighbour's memory as its weights, and so look released.
            with suppress(StartError):  # Its own parts report it.
                server.wait_until_ready()
            return server

        if set(results.wanted) == {"large"}:
            checkpoint("llama-8b", models)
            results.run("large", _large, serve_large)
            return results.parts

        checkpoint("llama", models)
        # These two also warm the caches.
        first = serve_releasing("first", "restart", "kills")
        second = serve_releasing("second", "traffic", "worker-kills", "driver-kills")
        releasing = [each for each in (first, second) if each]

        began, cycles = time.perf_counter(), Cycles(serve("plain", small, *PLAIN_ARGUMENTS))
        results.run("restart", _restart, cycles, began)

        def plain_lane() -> None:
            results.run("cycles", _cycles, cycles)
            results.run("traffic:retracted", _traffic, cycles.server, 0)

        def second_lane() -> None:
            results.run("traffic:drained", _traffic, second, 30)
            results.run("worker-kills", _kills, second, True, False)
            results.run("driver-kills", _kills, second, True, True)

        with ThreadPoolExecutor() as pool:
            cycling, killing = pool.submit(plain_lane), pool.submit(second_lane)
            results.run("kills", _kills, first, False, None)
            killing.result()
            for server in releasing:
                server.stop()
            if results.wants("large"):
                checkpoint("llama-8b", models)
            cycling.result()
        cycles.server.stop()
        results.run("large", _large, serve_large)
    return results.parts


def _start(model: Path, log: Path, *arguments: str) -> Server:
    is_large = "8b" in model.name  # With SGLang's default graphs, as people serve it.
    graphs = [] if is_large else decode_graphs_only(importlib.metadata.version("sglang"), 8)
    command = [sys.executable, *STOCK, f"--model-path={model}", *graphs, *arguments]
    # torch_memory_saver is preloaded, before torch can show the loader its CUDA runtime.
    runtimes = [
        each for path in sys.path for each in Path(path).glob("nvidia/*/lib/libcudart.so.*")
    ]
    folders = [os.environ.get("LD_LIBRARY_PATH"), *(str(each.parent) for each in runtimes)]
    return Server(command, log, LD_LIBRARY_PATH=os.pathsep.join(filter(None, folders)))


class Cycles:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.done: list[dict[str, Any]] = []
        self.answers: set[tuple[int, ...]] = set()

    def add(self) -> dict[str, Any]:
        server, question = self.server, prompt(0, 8)
        # Each answer gets its own cached prefix. If the whole prompt is cached, SGLang computes its
        # last token again, and the first decode step races with the switch to the cached copy.
        earlier, later = (f"{when} {len(self.done)}" for when in ("before", "after"))
        for key in (earlier, later):
            ask(server, question[:-1], 1, extra_key=key)
        before = ask(server, question, 32, extra_key=earlier)
        began = time.perf_counter()
        parked = finish("checkpoint", server)
        checkpoint_s = time.perf_counter() - began
        while_parked = _memory(server)
        began = time.perf_counter()
        restored = finish("restore", server)
        tokens(server, count=1)
        first_token_s = time.perf_counter() - began
        ask(server, question[:-1], 1, extra_key=later)  # In case the KV cache was released.
        after = ask(server, question, 32, extra_key=later)
        cycle = {
            "checkpoint_s": checkpoint_s,
            "restore_to_first_token_s": first_token_s,
            "checkpoint": parked,
            "restore_steps_s": restored["seconds"],
            "while_parked": while_parked,
            "after": _memory(server),
            "same_tokens": before.tokens == after.tokens,
            "logprob_gap": logprob_gap(before, after),
        }
        self.done.append(cycle)
        self.answers.add(tuple(after.tokens))
        return cycle


def _restart(cycles: Cycles, began: float) -> dict[str, Any]:
    cycles.server.wait_until_ready()
    tokens(cycles.server, count=1)
    restart_s = time.perf_counter() - began
    timed = [cycles.add() for _ in range(_TIMED_CYCLES)]
    restore_s = statistics.median(each["restore_to_first_token_s"] for each in timed)
    return {
        "speed_up": restart_s / restore_s,
        "restart_to_first_token_s": restart_s,
        "restore_to_first_token_s": restore_s,
        "persistence_mode": nvidia_smi("--query-gpu=persistence_mode")[0],
        "cycles": timed,
    }


def _cycles(cycles: Cycles) -> dict[str, Any]:
    cycles.server.wait_until_ready()
    while len(cycles.done) < CYCLES:
        cycles.add()
    return {
        "same_tokens": len(cycles.answers) == 1
        and all(each["same_tokens"] for each in cycles.done),
        "distinct_tokens": len({token for answer in cycles.answers for token in answer}),
        "logprob_gaps": [each["logprob_gap"] for each in cycles.done],
        "parked_gpu_mib": [each["while_parked"]["gpu_mib"] for each in cycles.done],
        **{key: [each["after"][key] for each in cycles.done] for key in cycles.done[0]["after"]},
    }


def _traffic(server: Server, drain: float) -> dict[str, Any]:
    server.wait_until_ready()
    return under_traffic(server, drain, _LONG_TOKENS, 0.1, lambda: time.sleep(0.5))


def _kills(server: Server, worker_too: bool, in_driver: bool | None) -> dict[str, Any]:
    """At the driver's steps, at the others, or (None) at all."""
    server.wait_until_ready()
    steps = [
        (command, step)
        for command in ("checkpoint", "restore")
        for step in finish(command, server)["seconds"]
        if not step.startswith("waiting") and in_driver in (None, step.startswith(_DRIVER_STEPS))
    ]
    survived = {": ".join(each): survives_kill(server, *each, worker_too) for each in steps}
    return {"survived": survived, "after": _memory(server)}


def _large(serve: Callable[[], Server]) -> dict[str, Any]:
    with serve() as first:  # It warms the caches.
        first.wait_until_ready()
    await_idle_gpu()
    began = time.perf_counter()
    restart = _restart(Cycles(server := serve()), began)
    settings = Client(psutil.Process(server.process.pid), [], TIMEOUT_S).info("server")
    memory = settings["internal_states"][0]["memory_usage"]
    return {
        "weights_gib": memory["weight"],
        "kv_cache_gib": memory["kvcache"],
        **restart,
        "released": _released(server),
        "journal_deleted": _journal_deleted(server),
    }


def _released(server: Server) -> dict[str, Any]:
    """Its owner has released the KV cache, as an RL trainer does."""
    before = tokens(server)
    flush_cache(server)
    server.post("/release_memory_occupation", tags=["kv_cache"])
    held = [_memory(server)["gpu_mib"]]
    for command in ("checkpoint", "restore"):
        finish(command, server)
        held.append(_memory(server)["gpu_mib"])
    server.post("/resume_memory_occupation", tags=["kv_cache"])
    return {"gpu_mib": held, "same_tokens": tokens(server) == before}


def _journal_deleted(server: Server) -> dict[str, Any]:
    before = tokens(server)
    finish("checkpoint", server)
    journal_path(server.process.pid).unlink()
    return {
        "changed": finish("restore", server)["changed"],
        "same_tokens": tokens(server) == before,
    }


def _memory(server: Server) -> dict[str, int]:
    root = psutil.Process(server.process.pid)
    usage = {"gpu_mib": 0, "host_mib": 0, "descriptors": 0}
    with suppress(RuntimeError):  # A parked server is not listed at all.
        usage["gpu_mib"] = gpu_memory_mib(server)
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            usage["host_mib"] += process.memory_info().rss >> 20
            usage["descriptors"] += process.num_fds()
    return usage | {"whole_gpu_mib": int(nvidia_smi("--query-gpu=memory.used")[0])}
