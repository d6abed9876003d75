"""DeepSeek with the expert recorder: compiled on stock, compiled with sglfix, and uncompiled."""

import statistics
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.gpu import ask, logprob_gap, prompt, start
from tools.models import checkpoint
from tools.server import FIXED, STOCK, Server, StartError

RECORDER = "--expert-distribution-recorder-mode=stat"
COMPILE = ("--enable-torch-compile", "--torch-compile-max-bs=1")
_ONE_GRAPH = ("--cuda-graph-max-bs=1", "--disable-piecewise-cuda-graph")
_CAPTURE_ERROR = "operation not permitted when stream is capturing"
_TIMED_ROUNDS = 9
_TIMED_LENGTHS = (128, 1024)


def measure(folder: Path) -> dict[str, Any]:
    model = checkpoint("deepseek", folder)

    def server(name: str, launcher: tuple[str, ...], *arguments: str) -> Server:
        # A compile cache of its own, so that no server profits from another's work.
        environ = {
            "SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR": str(folder / name),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / f"{name}-inductor"),
        }
        log = folder / f"{name}.log"
        return start(launcher, model, log, *_ONE_GRAPH, RECORDER, *arguments, **environ)

    with (
        server("stock", STOCK, *COMPILE) as stock,
        server("sglfix", FIXED, *COMPILE) as fixed,
        server("uncompiled", STOCK) as uncompiled,
    ):
        with suppress(StartError):
            stock.wait_until_ready()
        fixed.wait_until_ready()
        uncompiled.wait_until_ready()
        return {
            "stock_dies_in_capture": _CAPTURE_ERROR in stock.output(),
            **compare_outputs(fixed, uncompiled),
            "decode_tokens_per_s": _decode_speeds({"sglfix": fixed, "uncompiled": uncompiled}),
            "actions": fixed.scheduler_status()["fixes"]["capture-state"]["actions"],
        }


def compare_outputs(fixed: Server, reference: Server) -> dict[str, Any]:
    replies, counts = [], []
    for server in (fixed, reference):
        server.post("/start_expert_distribution_record")
        replies.append([ask(server, prompt(seed, 16), 64) for seed in range(4)])
        server.post("/stop_expert_distribution_record")
        server.post("/dump_expert_distribution_record")
        counts.append(_expert_counts(server.log.with_suffix("")))
    pairs = list(zip(*replies, strict=True))
    return {
        "same_tokens": all(ours.tokens == theirs.tokens for ours, theirs in pairs),
        "distinct_tokens": len({token for ours, _ in pairs for token in ours.tokens}),
        "largest_logprob_gap": max(logprob_gap(*pair) for pair in pairs),
        "expert_counts": dict(zip(("sglfix", "uncompiled"), counts, strict=True)),
    }


def _expert_counts(folder: Path) -> list[int]:
    import torch

    (dump,) = folder.glob("*.pt")
    counts: list[int] = torch.load(dump, map_location="cpu")["logical_count"].sum((0, 1)).tolist()
    return counts


def _decode_speeds(servers: dict[str, Server]) -> dict[int, dict[str, dict[str, float]]]:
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
