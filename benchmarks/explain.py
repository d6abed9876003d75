"""Time and peak memory of `sglfix explain` on generated logs. Needs no GPU, and 1 GB of disk."""

import json
import subprocess
import sys
import time
from pathlib import Path

from tools.server import clean_environ

_SIZES = {"1 MB": 10**6, "10 MB": 10**7, "1 GB": 10**9}
_DECODE = (
    "[2026-05-17 07:41:09 TP0] Decode batch, #running-req: 12, #token: 48211, token usage: 0.31, "
    "cuda graph: True, gen throughput (token/s): 913.42, #queue-req: 0\n"
)
_FILLERS = {
    "healthy": _DECODE,
    "one line": _DECODE.replace("\n", " "),
    "progress bars": "\rLoading safetensors checkpoint shards:  41% Completed | 67/163 [01:52]",
    "colour codes": "".join(f"\x1b[36m{word}\x1b[0m " for word in _DECODE.split()) + "\n",
    "errors": (
        "[2026-05-17 07:41:09] Request failed: Traceback (most recent call last):\n"
        '  File "/srv/sglang/srt/managers/tokenizer_manager.py", line 512, in _validate\n'
        "ValueError: The input is longer than the model's context length.\n"
    ),
    "short errors": "KeyError: 1\n",
    "quoted errors": (
        "[2026-05-17 07:41:09] Receive: obj=GenerateReqInput(text='Scheduler hit an exception: "
        "Traceback (most recent call last):\\nRuntimeError: CUDA out of memory')\n"
    ),
}
_FAILURE = (
    b"\n[2026-05-17 07:41:10 TP3] Scheduler hit an exception: Traceback (most recent call last):\n"
    b"OSError: [Errno 28] No space left on device\n"
)
# The kernel counts a parent's memory towards its child's peak, so the child reports its own.
_MEASURED = """
import sys
from sglfix.cli import main
main(sys.argv[1:])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
"""


def measure(folder: Path) -> dict[str, dict[str, dict[str, float]]]:
    log = folder / "generated.log"
    return {
        kind: {name: _explain(log, filler.encode(), size) for name, size in _SIZES.items()}
        for kind, filler in _FILLERS.items()
    }


def _explain(log: Path, filler: bytes, size: int) -> dict[str, float]:
    """The failure is in the middle, where it is hardest to find."""
    piece = filler * (500_000 // len(filler))
    half = [piece] * (size // 10**6)
    with log.open("wb") as file:
        file.writelines([*half, _FAILURE, *half])
    command = [sys.executable, "-c", _MEASURED, "explain", "--json", str(log)]
    began = time.perf_counter()
    result = subprocess.run(command, env=clean_environ(), capture_output=True, check=True)
    seconds = time.perf_counter() - began
    log.unlink()
    if json.loads(result.stdout)["name"] != "disk-full":
        raise RuntimeError(f"the failure was missed among {filler!r}: {result.stdout!r}")
    return {"seconds": round(seconds, 2), "peak_mb": round(int(result.stderr) / 1000)}
