"""Starts of other models, layouts and entry points. Stock and sglfix start at the same moment.

START_CASES picks cases by a regular expression. Ranks share the GPU, as in `ranks`.
"""

import importlib.metadata
import json
import os
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu import (
    Reply,
    actions_of,
    ask,
    compare,
    first_on_path,
    gpu_memory_mib,
    is_picked,
    prompt,
)
from benchmarks.timed_start import await_lines, durations
from benchmarks.whole_start import ENDS
from tools.cpu_server import add_tokenizer
from tools.models import checkpoint
from tools.server import FIXED, PLAIN_ARGUMENTS, STOCK, Server, StartError, decode_graphs_only
from tools.vision_model import VISION_ARGUMENTS, vision_checkpoint


class Case(NamedTuple):
    model: str
    arguments: tuple[str, ...] = ()
    entry: tuple[str, ...] = ()
    """A command that takes SGLFIX_ENABLE, in place of the two launchers."""


_RELEASE = next((each.version for each in importlib.metadata.distributions(name="sglang")), "1")
# Ranks on one GPU take a tenth of a second for each sum, so they get few graphs.
_TWO_RANKS = (
    "--tp=2",
    "--cuda-graph-max-bs=4",
    "--chunked-prefill-size=48",
    "--enforce-disable-flashinfer-allreduce-fusion",
)
_OVER_NCCL = (*_TWO_RANKS, "--disable-custom-all-reduce")
CASES = {
    "deep MoE": Case("deep-moe"),
    "TP 2": Case("wide-llama", _OVER_NCCL),
    "TP 2, custom all-reduce": Case("qwen3", _TWO_RANKS),
    "DP attention": Case("qwen3-moe", (*_OVER_NCCL, "--dp=2", "--enable-dp-attention")),
    "Qwen3, sglang serve": Case("qwen3", entry=(shutil.which("sglang") or "sglang", "serve")),
    "Qwen2, Engine": Case("qwen2", entry=(sys.executable, "-m", "benchmarks.served_engine")),
    "multimodal": Case("vision", VISION_ARGUMENTS),
    "Llama": Case("llama"),
    "decode graphs only": Case("llama", tuple(decode_graphs_only(_RELEASE, 256))),
    "Qwen3 in FP8": Case("qwen3-fp8", ("--chunked-prefill-size=512",)),
}
_PAIRS_AT_ONCE = int(os.environ.get("START_PAIRS", 2))
_PROMPT_LENGTHS = (3, 40, 300, 3000)
_COMMON = [each for each in PLAIN_ARGUMENTS if each != "--skip-tokenizer-init"]


def measure(folder: Path) -> dict[str, Any]:
    cases = {name: case for name, case in CASES.items() if is_picked("START_CASES", name)}
    homes = [folder / re.sub(r"\W+", "-", name) for name in cases]
    with ThreadPoolExecutor(len(cases)) as writers:
        models = list(writers.map(_write, [case.model for case in cases.values()], homes))
    with ThreadPoolExecutor(_PAIRS_AT_ONCE) as pool:
        return dict(zip(cases, pool.map(_compare, cases, models), strict=True))


def _write(name: str, folder: Path) -> Path:
    return (
        vision_checkpoint(folder) if name == "vision" else add_tokenizer(checkpoint(name, folder))
    )


def _compare(name: str, model: Path) -> dict[str, Any]:
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(_run, CASES[name], model, mode) for mode in ("stock", "sglfix")]
    try:
        (stock, expected), (fixed, replies) = (each.result() for each in runs)
        result = {"stock": stock, "sglfix": fixed, **compare(replies, expected)}
    except (StartError, OSError) as error:
        result = {"error": str(error)[-2500:]}
    print(name, json.dumps(result), file=sys.stderr, flush=True)
    return result


def _run(case: Case, model: Path, mode: str) -> tuple[dict[str, Any], list[Reply]]:
    is_fixed = mode == "sglfix"
    entry = case.entry or (sys.executable, *(FIXED if is_fixed else STOCK))
    environ = {"SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0"}
    environ["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"  # Neighbours take memory meanwhile.
    if case.entry:
        environ["SGLFIX_ENABLE"] = str(int(is_fixed))
    if "--tp=2" in case.arguments:
        environ |= first_on_path(Path(__file__).with_name("one_gpu_ranks"))
    command = [*entry, f"--model-path={model}", *_COMMON, *case.arguments]
    began = time.perf_counter()
    with Server(command, model.with_name(f"{model.name}-{mode}.log"), **environ) as server:
        reached = await_lines(server, began, ENDS)
        ask(server, prompt(0, 16), 1)
        result: dict[str, Any] = {"phases": durations(reached, began)}
        lengths = [each for each in _PROMPT_LENGTHS if each < 100 or "--tp=2" not in case.arguments]
        replies = [ask(server, prompt(length, length), 8) for length in lengths]
        result["gpu_mib"] = gpu_memory_mib(server)
        result["graphed_prefills"] = len(re.findall("Prefill.*graph: True", server.output()))
        if is_fixed:
            result["actions"] = actions_of(server)
    return result, replies
