"""What the GPU scenarios share. They use the SGLang that is installed for this Python."""

import gzip
import importlib.metadata
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tools.server import PLAIN_ARGUMENTS, Server, decode_graphs_only

# Unlikely tokens, whose log-probabilities show any change in the last hidden state.
_WATCHED_TOKENS = list(range(100, 116))
_IDLE_GPU_MIB = 1000
_TIMED_ROUNDS = 9
_TIMED_LENGTHS = (128, 1024)


class Reply(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    hidden_states: Any
    seconds: float


def start(
    launcher: Sequence[str], model: Path, log: Path, *arguments: str, **environ: str
) -> Server:
    command = [sys.executable, *launcher, f"--model-path={model}", *PLAIN_ARGUMENTS, *arguments]
    return Server(command, log, **environ)


def is_picked(variable: str, case: str) -> bool:
    """The variable holds a regular expression. Without it, every case runs."""
    return bool(re.search(os.environ.get(variable, ""), case))


def first_on_path(*folders: Path) -> dict[str, str]:
    entries = [*map(str, folders), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, entries))}


def actions_of(server: Server) -> dict[str, int]:
    """What all fixes have done in its first scheduler."""
    fixes = server.scheduler_status()["fixes"].values()
    return {action: count for fix in fixes for action, count in fix["actions"].items()}


def one_graph_only() -> list[str]:
    return decode_graphs_only(importlib.metadata.version("sglang"), 1)


def prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(10, 1000), k=length)


def ask(
    server: Server, tokens: list[int], new_tokens: int, logprobs: bool = True, **body: Any
) -> Reply:
    if logprobs:
        body |= {"return_logprob": True, "token_ids_logprob": _WATCHED_TOKENS}
    began = time.perf_counter()
    reply = server.generate(new_tokens, input_ids=tokens, **body)
    seconds = time.perf_counter() - began
    meta = reply["meta_info"]
    watched = [entry[0] for step in meta.get("output_token_ids_logprobs", []) for entry in step]
    return Reply(reply["output_ids"], watched, meta.get("hidden_states"), seconds)


def flush_cache(server: Server) -> None:
    time.sleep(0.5)  # SGLang refuses while the overlap scheduler finishes its last step.
    server.post("/flush_cache")


def logprob_gap(first: Reply, second: Reply) -> float:
    return max(abs(a - b) for a, b in zip(first.logprobs, second.logprobs, strict=True))


def compare(replies: list[Reply], reference: list[Reply]) -> dict[str, Any]:
    pairs = list(zip(replies, reference, strict=True))
    return {
        "same_tokens": all(ours.tokens == theirs.tokens for ours, theirs in pairs),
        "distinct_tokens": len({token for reply in replies for token in reply.tokens}),
        "largest_logprob_gap": max(logprob_gap(*pair) for pair in pairs),
    }


def decode_speeds(servers: dict[str, Server]) -> dict[int, dict[str, dict[str, float]]]:
    speeds = {}
    for length in _TIMED_LENGTHS:
        rounds: dict[str, list[float]] = {name: [] for name in servers}
        for seed in range(_TIMED_ROUNDS):
            for name, server in servers.items():
                reply = ask(server, prompt(length + seed, 16), length, logprobs=False)
                rounds[name].append(length / reply.seconds)
        speeds[length] = {
            name: {"median": statistics.median(each), "min": min(each), "max": max(each)}
            for name, each in rounds.items()
        }
    return speeds


def gpu_step_us(server: Server) -> float:
    """One graph replay, first kernel to last. On so small a model, tokens/s is bound by the CPU."""
    folder = Path(tempfile.mkdtemp(dir=server.log.parent))
    server.post("/start_profile", output_dir=str(folder), activities=["GPU"], with_stack=False)
    ask(server, prompt(9, 16), 128, logprobs=False)
    server.post("/stop_profile")
    (trace,) = folder.glob("*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    replays: dict[int, list[float]] = {
        event["args"]["correlation"]: [] for event in events if "GraphLaunch" in event["name"]
    }
    for event in events:
        if event.get("cat") == "kernel" and event["args"]["correlation"] in replays:
            replays[event["args"]["correlation"]] += event["ts"], event["ts"] + event["dur"]
    return statistics.median(max(times) - min(times) for times in replays.values() if times)


def gpu_memory_mib(server: Server) -> int:
    """What the driver has given to the server's processes, whatever else is on the GPU."""
    root = psutil.Process(server.process.pid)
    pids = {process.pid for process in (root, *root.children(recursive=True))}
    rows = [line.split(",") for line in nvidia_smi("--query-compute-apps=pid,used_memory")]
    used = [int(mib) for pid, mib in rows if int(pid) in pids]
    if not used:
        raise RuntimeError("nvidia-smi lists no process of the server: in Docker, use --pid=host")
    return sum(used)


def await_idle_gpu() -> None:
    """A killed server's memory takes a moment to return, and decides the next one's KV cache."""
    while int(nvidia_smi("--query-gpu=memory.used")[0]) > _IDLE_GPU_MIB:
        time.sleep(0.1)


def gpu_name() -> str:
    return nvidia_smi("--query-gpu=name,driver_version")[0]


def nvidia_smi(query: str) -> list[str]:
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).splitlines()
