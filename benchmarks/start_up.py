"""A whole start on the CPU, from launch to first token: stock, its best settings and sglfix."""

import sys
import time
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.chart import draw_phases
from benchmarks.timed_start import Phases, await_lines, durations, median_start, only_llama
from tools.cpu_server import CPU_ENVIRON
from tools.demo import cpu_arguments
from tools.environments import NEWEST, python_for
from tools.releases import source_of
from tools.server import FIXED, STOCK, Server

_ENDS = {
    "launcher's imports": "server_args=",
    "worker's imports": "Load weight begin",
    "model and weights": "Load weight end",
    "server and warm-up": "ready to roll",
}


class Case(NamedTuple):
    release: str
    modes: Sequence[str] = ("stock", "sglfix")
    rounds: int = 1
    arguments: Sequence[str] = ()
    has_bytecode: bool = True
    uses_script: bool = False


_ALL_MODES = ("stock", "best settings", "sglfix")
_CHARTED = {release: Case(release, _ALL_MODES, rounds=3) for release in ("0.5.12", NEWEST)}
_OTHERS = {
    "0.5.12, sglang serve": Case("0.5.12", uses_script=True),
    "0.5.12, --dp 2": Case("0.5.12", arguments=["--dp=2"]),
    "0.5.12, no bytecode": Case("0.5.12", has_bytecode=False),
}


def measure(folder: Path) -> dict[str, Any]:
    result = {name: _compare(case, folder) for name, case in (_CHARTED | _OTHERS).items()}
    title = "From launch to first token, on two CPU cores"
    draw_phases({name: result[name] for name in _CHARTED}, title, folder / "start-up.svg")
    return result


def _compare(case: Case, folder: Path) -> dict[str, Phases]:
    """Each mode's median start. The modes take turns, and must all give the same answer."""
    starts: dict[str, list[Phases]] = {mode: [] for mode in case.modes}
    answers = []
    if not case.has_bytecode:
        _first_token(case, "sglfix", folder)  # Fills its cache, as a loaded archive would.
    for _ in range(case.rounds):
        for mode in case.modes:
            phases, answer = _first_token(case, mode, folder)
            starts[mode].append(phases)
            answers.append(answer)
    if any(each != answers[0] for each in answers):
        raise RuntimeError(f"the log-probabilities differ: {answers}")
    medians = {mode: median_start(each, itemgetter("total")) for mode, each in starts.items()}
    print(case, medians, file=sys.stderr)
    return medians


def _first_token(case: Case, mode: str, folder: Path) -> tuple[Phases, object]:
    python = python_for(case.release)
    command: list[str | Path] = [python, *(FIXED if mode == "sglfix" else STOCK)]
    environ = CPU_ENVIRON | {"XDG_CACHE_HOME": str(folder / "cache")}
    if case.uses_script:
        command = [python.with_name("sglang"), "serve"]
        environ["SGLFIX_ENABLE"] = str(int(mode == "sglfix"))
    if not case.has_bytecode:
        environ["PYTHONPYCACHEPREFIX"] = "/dev/null"  # As in a read-only image that has none.
    command += [*cpu_arguments(), *case.arguments]
    if mode == "best settings":
        environ |= only_llama(source_of(case.release) / "sglang")
        command.append("--skip-server-warmup")
    began = time.perf_counter()
    with Server(command, folder / "server.log", **environ) as server:
        reached = await_lines(server, began, _ENDS)
        reply = server.generate(1, text="The capital of France is", return_logprob=True)
        return durations(reached, began), reply["meta_info"]["output_token_logprobs"]
