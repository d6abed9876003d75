"""DeepSeek with the expert recorder: compiled on stock, compiled with sglfix, and uncompiled."""

import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.gpu import (
    Reply,
    ask,
    compare,
    decode_speeds,
    gpu_step_us,
    one_graph_only,
    prompt,
    start,
)
from tools.models import checkpoint
from tools.server import FIXED, STOCK, Server, StartError

_RECORDER = "--expert-distribution-recorder-mode=stat"
_COMPILE = ("--enable-torch-compile", "--torch-compile-max-bs=1")
_CAPTURE_ERROR = "operation not permitted when stream is capturing"


def measure(folder: Path) -> dict[str, Any]:
    model = checkpoint("deepseek", folder)
    with (
        _serve(model, "stock", STOCK, *_COMPILE, _RECORDER) as stock,
        _serve(model, "stock-no-recorder", STOCK, *_COMPILE) as stock_no_recorder,
        _serve(model, "sglfix", FIXED, *_COMPILE, _RECORDER) as fixed,
        _serve(model, "uncompiled", STOCK, _RECORDER) as uncompiled,
    ):
        with suppress(StartError):
            stock.wait_until_ready()
        for server in (stock_no_recorder, fixed, uncompiled):
            server.wait_until_ready()
        compared = {"sglfix": fixed, "uncompiled": uncompiled}
        replies, counts = {}, {}
        for name, server in compared.items():
            replies[name], counts[name] = _recorded_replies(server)
        return {
            "stock_dies_in_capture": _CAPTURE_ERROR in stock.output(),
            "stock_no_recorder": compare(_replies(stock_no_recorder), replies["uncompiled"]),
            "sglfix": compare(replies["sglfix"], replies["uncompiled"]),
            "expert_counts": counts,
            "decode_tokens_per_s": decode_speeds(compared),
            "gpu_step_us": {name: gpu_step_us(server) for name, server in compared.items()},
            "actions": fixed.scheduler_status()["fixes"]["capture-state"]["actions"],
        }


def _serve(model: Path, name: str, launcher: tuple[str, ...], *arguments: str) -> Server:
    folder = model.parent / name
    admin_key = secrets.token_hex()
    server = start(
        launcher,
        model,
        folder.with_suffix(".log"),
        *one_graph_only(),
        *arguments,
        f"--admin-api-key={admin_key}",
        SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR=str(folder),
        # A compile cache of its own, so that no server profits from another's work.
        TORCHINDUCTOR_CACHE_DIR=f"{folder}-inductor",
    )
    server.headers["Authorization"] = f"Bearer {admin_key}"
    return server


def _replies(server: Server) -> list[Reply]:
    return [ask(server, prompt(seed, 16), 64) for seed in range(4)]


def _recorded_replies(server: Server) -> tuple[list[Reply], list[int]]:
    server.post("/start_expert_distribution_record")
    replies = _replies(server)
    server.post("/stop_expert_distribution_record")
    server.post("/dump_expert_distribution_record")
    return replies, _expert_counts(server.log.with_suffix(""))


def _expert_counts(folder: Path) -> list[int]:
    import torch

    (dump,) = folder.glob("*.pt")
    counts: list[int] = torch.load(dump, map_location="cpu")["logical_count"].sum((0, 1)).tolist()
    return counts
