"""DeepGEMM's paged indexer with and without the repair: memory errors, results and speed.

The read past the end happens only under compute-sanitizer, which stops it. Elsewhere the lengths
have spare room behind them.
"""

import hashlib
import importlib
import json
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tools import ROOT
from tools.server import clean_environ

_TOGGLES = {"stock": "off", "sglfix": "auto"}
_SANITIZER = ("compute-sanitizer", "--tool=memcheck", "--print-limit=1", "--padding=64")
_SIZES = ((1, 512), (16, 4096), (120, 1), (120, 8192))
_CALLS_A_GRAPH = 50


def measure(folder: Path) -> dict[str, Any]:
    def child(name: str, task: str, *prefix: str) -> str:
        environ = clean_environ(
            SGLFIX_ENABLE="1",
            SGLFIX_DEEPGEMM_GUARD=_TOGGLES[name],
            SGLANG_DG_CACHE_DIR=str(folder / "cache"),
            **({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if prefix else {}),
        )
        command = [*prefix, sys.executable, "-m", __name__, task]
        log = folder / f"{name}-{task}.log"
        with log.open("w") as output:
            subprocess.run(command, cwd=ROOT, env=environ, stdout=output, stderr=output)
        return log.read_text()

    def sanitized(name: str) -> dict[str, Any]:
        output = child(name, "exact", *_SANITIZER)
        errors = re.search(r"ERROR SUMMARY: (\d+)", output)
        first = re.search(r"Invalid __\w+__ read of size \d+", output)
        finished = "\n{}" in output
        return {"errors": errors and int(errors[1]), "first": first and first[0], "ends": finished}

    with ThreadPoolExecutor() as pool:
        memcheck = dict(zip(_TOGGLES, pool.map(sanitized, _TOGGLES), strict=True))
    runs = {
        name: json.loads(re.findall(r"(?m)^\{.*", child(name, "padded"))[-1]) for name in _TOGGLES
    }
    return {"memcheck": memcheck, **runs}


def _in_child(task: str) -> dict[str, Any]:
    importlib.import_module("sglfix")
    library = importlib.import_module("sglang.srt.layers.deep_gemm_wrapper.compile_utils").deep_gemm
    checks = importlib.import_module("sglfix.fixes.deepgemm_guard.checks")
    torch = checks.torch
    if task == "exact":
        lengths = torch.ones(128, 1, dtype=torch.int32, device="cuda")
        checks.paged_logits(library, 32, 128, lengths, 1).run()
        torch.cuda.synchronize()
        return {}
    results = {}
    for batch, longest in _SIZES:
        torch.manual_seed(0)
        lengths = torch.zeros(batch + 8, 1, dtype=torch.int32, device="cuda")[:batch]
        case = checks.paged_logits(library, 32, 128, lengths, longest)
        logits = [got.cpu().numpy().tobytes() for _, got, _ in checks.eager_then_replayed(case)]
        results[f"{batch} rows up to {longest}"] = {
            "logits": [hashlib.sha256(each).hexdigest()[:12] for each in logits],
            "call_us": _call_us(torch, case.run),
        }
    return results


def _call_us(torch: Any, call: Any) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_CALLS_A_GRAPH):
            call()
    times = []
    for _ in range(200):
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        began.record()
        graph.replay()
        ended.record()
        ended.synchronize()
        times.append(began.elapsed_time(ended) * 1000 / _CALLS_A_GRAPH)
    return float(statistics.median(times))


if __name__ == "__main__":
    print(f"\n{json.dumps(_in_child(sys.argv[1]))}", flush=True)
