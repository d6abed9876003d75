"""The serving fixes on GPU servers with graphs and the overlap scheduler, stock beside sglfix.

SERVING_CASES picks cases by a regular expression. All servers run at once, so nothing is timed.
"""

import importlib.metadata
import json
import os
import re
import sys
import tempfile
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu import is_picked
from benchmarks.serving_cases import CASES, MOE, VISION, Case
from tools.cpu_server import add_tokenizer
from tools.forced_answers import Json
from tools.models import checkpoint
from tools.server import FIXED, PLAIN_ARGUMENTS, STOCK, Server, decode_graphs_only
from tools.vision_model import vision_checkpoint

_LAUNCHERS = {"sglfix": FIXED, "stock": STOCK}
_PATIENCE_S = int(os.environ.get("SERVING_PATIENCE_S", 420))
_LARGEST_GRAPH = 8
# The servers share the host's cores.
_ENVIRON = {
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
_ERROR = re.compile(r"^\w+Error: .*", re.MULTILINE)


def measure(folder: Path) -> Json:
    cases = {name: case for name, case in CASES.items() if is_picked("SERVING_CASES", name)}
    checkpoints = {(case.model, seed) for case in cases.values() for seed in case.seeds}
    with (
        tempfile.TemporaryDirectory() as models,
        ThreadPoolExecutor(len(checkpoints) + len(_LAUNCHERS) * len(CASES)) as pool,
    ):
        written = {each: pool.submit(_write, Path(models), *each) for each in checkpoints}
        runs = {
            f"{name}:{who}": pool.submit(
                _run,
                case,
                who,
                [written[case.model, seed] for seed in case.seeds],
                folder / f"{name}-{who}.log",
            )
            for name, case in cases.items()
            for who in _LAUNCHERS
            if who == "sglfix" or case.with_stock
        }
        return {name: run.result() for name, run in runs.items()}


def _write(parent: Path, model: str, seed: int) -> Path:
    if model == VISION:
        return vision_checkpoint(parent, seed)
    folder = checkpoint(model, parent, seed)
    return add_tokenizer(folder) if _has_tokenizer(model) else folder


def _has_tokenizer(model: str) -> bool:
    return model != MOE  # Its vocabulary is smaller than the real tokenizer's.


def _run(case: Case, who: str, written: list[Future[Path]], log: Path) -> Json:
    """Keeps what the case had found before any failure, and leaves the result beside the log."""
    result: Json = {}
    began = time.monotonic()
    try:
        models = [each.result() for each in written]
        with _start(case, who, models[0], log) as server:
            server.wait_until_ready(_PATIENCE_S)
            result["ready_s"] = round(time.monotonic() - began)
            for findings in case.ask(server, models):
                result |= findings
    except Exception:
        output = log.read_text(errors="replace") if log.exists() else ""
        result["failure"] = {
            "error": traceback.format_exc(limit=-2, chain=False)[-1000:],
            "server_errors": list(dict.fromkeys(_ERROR.findall(output))),
            "log_tail": output[-2000:],
        }
    result["total_s"] = round(time.monotonic() - began)
    log.with_suffix(".json").write_text(json.dumps(result))
    print(log.stem, json.dumps(result), file=sys.stderr, flush=True)
    return result


def _start(case: Case, who: str, model: Path, log: Path) -> Server:
    unwanted = "--skip-tokenizer-init" if _has_tokenizer(case.model) else None
    arguments = [
        f"--model-path={model}",
        *(each for each in PLAIN_ARGUMENTS if each != unwanted),
        *decode_graphs_only(importlib.metadata.version("sglang"), _LARGEST_GRAPH),
        "--sleep-on-idle",  # Otherwise each idle scheduler takes a core from those that start.
        *(each.format(model=model) for each in case.arguments),
    ]
    return Server([sys.executable, *_LAUNCHERS[who], *arguments], log, **_ENVIRON | case.environ)
