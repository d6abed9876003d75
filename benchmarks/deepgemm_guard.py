"""An FP8 DeepSeek server on a healthy DeepGEMM, and on copies of it that are broken on purpose."""

import importlib.util
import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.deepgemm_warmup import guard_actions
from benchmarks.gpu import Reply, ask, compare, first_on_path, one_graph_only, prompt, start
from tools.models import checkpoint
from tools.server import FIXED, STOCK, Server, StartError

# Each is added to the copy's Python. The crash is the host's: nothing here faults the GPU.
SABOTAGE = {
    "wrong": "def fp8_gemm_nt(a, b, d, *more, **named):\n"
    "    fp8_fp4_gemm_nt(a, b, d, *more, **named)\n"
    "    d.mul_(1.5)\n",
    "crash": "def fp8_gemm_nt(*args, **named):\n    os.abort()\n",
}


def measure(folder: Path) -> dict[str, Any]:
    model = checkpoint("deepseek-fp8", folder)
    faults = {
        name: first_on_path(broken_copy(folder / name, code)) for name, code in SABOTAGE.items()
    }
    faults["no-nvcc"] = {"DG_JIT_NVCC_COMPILER": str(folder / "absent")}
    with ExitStack() as running:

        def serve(name: str, launcher: tuple[str, ...], *arguments: str, **environ: str) -> Server:
            environ |= {
                "SGLANG_DG_CACHE_DIR": str(folder / f"{name}-cache"),
                "SGLANG_JIT_DEEPGEMM_PRECOMPILE": str(int(launcher == FIXED)),
            }
            log = folder / f"{name}.log"
            server = start(launcher, model, log, *one_graph_only(), *arguments, **environ)
            return running.enter_context(server)

        reference = serve("reference", STOCK, "--fp8-gemm-backend=triton")
        servers = {"healthy": serve("healthy", FIXED)}
        for fault, environ in faults.items():
            servers[f"{fault}-stock"] = serve(f"{fault}-stock", STOCK, **environ)
            servers[fault] = serve(fault, FIXED, **environ)
        expected = _replies(reference)
        return {name: _outcome(server, expected) for name, server in servers.items()}


def broken_copy(site: Path, code: str) -> Path:
    spec = importlib.util.find_spec("deep_gemm")
    assert spec and spec.origin
    shutil.copytree(Path(spec.origin).parent, site / "deep_gemm")
    with (site / "deep_gemm/__init__.py").open("a") as file:
        file.write(f"\n{code}")
    return site


def _replies(server: Server) -> list[Reply]:
    server.wait_until_ready()
    return [ask(server, prompt(seed, 16), 32) for seed in range(4)]


def _outcome(server: Server, expected: list[Reply]) -> dict[str, Any]:
    try:
        outcome = {"serves": True, **compare(_replies(server), expected)}
    except StartError:
        return {"serves": False}
    said = re.findall(r"\[sglfix\] (?!Ready in )(.*)", server.output())
    return outcome | ({"guard": guard_actions(server), "said": said[1:]} if said else {})
