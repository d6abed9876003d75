"""Servers of several ranks on one GPU, stock beside sglfix, against one stock rank.

RANKS_CASES picks runs, such as `pp-fp8:stock`, by a regular expression. The GPU is time-sliced, so
nothing here is timed.
"""

import importlib.metadata
import json
import os
import re
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import requests

from benchmarks.deepgemm_guard import SABOTAGE, broken_copy
from benchmarks.gpu import (
    Reply,
    actions_of,
    ask,
    compare,
    first_on_path,
    flush_cache,
    is_picked,
    prompt,
    start,
)
from benchmarks.rank_cases import CASES, Case
from sglfix.matrix.catalog import load_catalog
from sglfix.settings import toggle_variable
from tools.models import checkpoint
from tools.server import FIXED, STOCK, Server, StartError, free_port

_SHIM = Path(__file__).with_name("one_gpu_ranks")
_SCALES_FIX = "llama-fp8-scales"
_SERVERS_AT_ONCE = int(os.environ.get("RANKS_AT_ONCE", 6))
_PATIENCE_S = int(os.environ.get("RANKS_PATIENCE_S", 420))
_ERROR = re.compile(r"^\S*(?:Error|Exception): .*", re.MULTILINE)


def measure(folder: Path) -> dict[str, Any]:
    release = importlib.metadata.version("sglang")
    chosen = [
        (f"{name}:{who}", case, launcher)
        for name, case in CASES.items()
        for who, launcher in {"sglfix": FIXED, "stock": STOCK}.items()
        if case.release == release and (who == "sglfix" or case.with_stock)
        if is_picked("RANKS_CASES", f"{name}:{who}")
    ]
    names = list(dict.fromkeys(case.model for _, case, _ in chosen))
    results: dict[str, Any] = {}
    with ThreadPoolExecutor() as helpers, ThreadPoolExecutor(_SERVERS_AT_ONCE) as pool:
        models = dict(
            zip(names, helpers.map(checkpoint, names, [folder] * len(names)), strict=True)
        )
        references = {name: helpers.submit(_reference, models[name], folder) for name in names}

        def run(name: str, case: Case, launcher: tuple[str, ...]) -> None:
            outcome = _outcome(name, case, launcher, models[case.model], references[case.model])
            results[name] = outcome
            print(name, json.dumps(outcome), file=sys.stderr, flush=True)

        for each in [pool.submit(run, *each) for each in chosen]:
            each.result()
    return dict(sorted(results.items()))


def _reference(model: Path, folder: Path) -> list[Reply]:
    arguments = (
        "--disable-cuda-graph",
        "--disable-piecewise-cuda-graph",
        "--fp8-gemm-backend=triton",
    )
    # Stock drops a block-FP8 Llama's scales, so that one fix is on. It has no other effect.
    only_scales = {toggle_variable(fix): "off" for fix in load_catalog() if fix != _SCALES_FIX}
    launcher, environ = (FIXED, only_scales) if "llama" in model.name else (STOCK, {})
    with start(launcher, model, folder / f"{model.name}.log", *arguments, **environ) as server:
        server.wait_until_ready()
        return _replies(server)


def _replies(server: Server) -> list[Reply]:
    return [ask(server, prompt(seed, length), 12) for seed, length in enumerate((7, 40))]


def _outcome(
    name: str, case: Case, launcher: tuple[str, ...], model: Path, reference: Future[list[Reply]]
) -> dict[str, Any]:
    folder = model.parent / name.replace(":", "-")
    folder.mkdir()
    began = time.monotonic()
    with ExitStack() as running:
        rendezvous = f"--dist-init-addr=127.0.0.1:{free_port()}"
        nodes = [
            running.enter_context(_start(case, launcher, model, folder, node, rendezvous))
            for node in range(case.nodes)
        ]
        try:
            nodes[0].wait_until_ready((launcher == STOCK and case.patience_s) or _PATIENCE_S)
            outcome = {
                "serves": True,
                **compare(_answers(case, nodes[0], model), reference.result()),
            }
            if launcher == FIXED:
                outcome["actions"] = actions_of(nodes[0])
        except (StartError, requests.RequestException):
            outcome = {"serves": False, "ends": nodes[0].process.poll() is not None}
        log = "\n".join(node.output() for node in nodes)
    said = re.findall(r"\[sglfix\] (?!Ready in )(.*)", log)
    return outcome | {
        "seconds": round(time.monotonic() - began),
        "said": list(dict.fromkeys(each for each in said if not re.search("on SGLang|done", each))),
        "errors": [] if outcome["serves"] else list(dict.fromkeys(_ERROR.findall(log)))[:3],
        "fuses": "FlashInfer workspace initialized" in log,
    }


def _start(
    case: Case, launcher: tuple[str, ...], model: Path, folder: Path, node: int, rendezvous: str
) -> Server:
    arguments = case.arguments.copy()
    if case.draft:
        arguments.append(f"--speculative-draft-model-path={checkpoint(case.draft, folder)}")
    folders = [_SHIM]
    environ = {"SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0", **case.environ}
    environ["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"  # Neighbours take memory meanwhile.
    if case.nodes > 1:
        arguments += [f"--nnodes={case.nodes}", f"--node-rank={node}", rendezvous]
        environ["SGLANG_DG_CACHE_DIR"] = str(folder / f"cache-{node}")
    if case.broken_node == node:
        folders.insert(0, broken_copy(folder / "broken", SABOTAGE["wrong"]))
    environ |= first_on_path(*folders)
    return start(launcher, model, folder / f"node-{node}.log", *arguments, **environ)


def _answers(case: Case, server: Server, model: Path) -> list[Reply]:
    if case.recaptures:
        _replies(server)
        flush_cache(server)
        server.post("/update_weights_from_disk", model_path=str(model), recapture_cuda_graph=True)
    return _replies(server)
