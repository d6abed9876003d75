"""How long `sglfix doctor` takes on a real install, in milliseconds. Needs no GPU."""

from pathlib import Path
from typing import Any

from benchmarks.timing import median_ms
from tools.environments import NEWEST, python_for

_NO_GPU = 3
_USUAL = [
    *("--model-path", "org/name", "--tp", "8", "--host", "127.0.0.1", "--port", "30000"),
    *("--trust-remote-code", "--mem-fraction-static", "0.8", "--attention-backend", "triton"),
    *("--enable-metrics", "--chunked-prefill-size", "8192", "--max-running-requests", "128"),
]


def measure(folder: Path) -> dict[str, Any]:
    def doctor_ms(release: str, words: list[str], **environ: str) -> int:
        command = str(python_for(release)), "-m", "sglfix", "doctor", "--", *words
        status = _NO_GPU if words else 0
        return median_ms(*command, status=status, CUDA_VISIBLE_DEVICES="", **environ)

    return {
        release: {
            "no arguments": doctor_ms(release, []),
            "10 flags": doctor_ms(release, _USUAL),
            "100 flags": doctor_ms(release, _USUAL * 10),
            "10 flags and an unknown variable": doctor_ms(release, _USUAL, SGLANG_UNKNOWN="1"),
        }
        for release in ("0.4.6.post4", "0.5.12", NEWEST)
    }
