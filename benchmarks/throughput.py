"""Throughput at 256 clients, of a stock CPU server and of one with every fix.

The model costs next to nothing, so the fixes weigh more here than on a real server. The servers
take turns, as a machine's speed drifts by more than the fixes cost.
"""

import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.timing import compare_rounds
from tools import ROOT
from tools.server import FIXED, STOCK, Server
from tools.traffic import Stream, fast_server, generation, processes_of

RELEASE, CLIENTS, ROUNDS = "0.5.12", 256, 20
_PROMPT_TOKENS, _NEW_TOKENS = 16, 16
_ARGUMENTS = (
    "--context-length=64",
    f"--max-running-requests={CLIENTS}",
    "--max-total-tokens=32768",
    "--disable-radix-cache",  # So that every round does the same work.
    "--log-level-http=warning",
)
_ENVIRON = {"PYTHONHASHSEED": "0"}
_PROFILE_S = 60
_OWN = f"{ROOT}/sglfix/"
Round = dict[str, float]


def measure(folder: Path, rounds: int = ROUNDS) -> dict[str, Any]:
    with ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as clients:
        servers = {}
        for name, launcher in {"stock": STOCK, "sglfix": FIXED}.items():
            (folder / name).mkdir(exist_ok=True)
            server = fast_server(RELEASE, folder / name, *_ARGUMENTS, launcher=launcher, **_ENVIRON)
            servers[name] = stack.enter_context(server)
        for server in servers.values():
            server.wait_until_ready()
            _round(server, clients)
        results: dict[str, list[Round]] = {name: [] for name in servers}
        for number in range(rounds):
            for name in sorted(servers, reverse=number % 2 == 0):
                results[name].append(_round(servers[name], clients))
        profile = _profile(servers["sglfix"], clients, folder / "profile")
    return {
        key: compare_rounds(*([each[key] for each in results[name]] for name in servers))
        for key in results["stock"][0]
    } | {"profile": profile}


def _profile(server: Server, clients: ThreadPoolExecutor, path: Path) -> dict[str, object]:
    """The share of the server's busy time that is sglfix's, which noise hides from the clock."""
    spy: list[str | Path] = [
        Path(sys.executable).with_name("py-spy"),
        "record",
        "--subprocesses",
        "--nonblocking",
    ]
    spy += ["--format=raw", "--full-filenames", "--nolineno", f"--duration={_PROFILE_S}"]
    with subprocess.Popen(
        [*spy, f"--output={path}", f"--pid={server.process.pid}"], stdout=subprocess.DEVNULL
    ) as sampler:
        while sampler.poll() is None:
            _round(server, clients)
    total, ours = 0, Counter[str]()
    for line in path.read_text().splitlines():
        stack, count = line.rsplit(" ", 1)
        total += int(count)
        # A library's time goes to the nearest of its callers in SGLang or sglfix.
        frames = [each for each in stack.split(";") if _OWN in each or "/sglang/" in each]
        if frames and _OWN in frames[-1]:
            ours[frames[-1].replace(_OWN, "")] += int(count)
    percent = round(100 * ours.total() / total, 2)
    return {"samples": total, "percent_in_sglfix": percent, "most": dict(ours.most_common(10))}


def _round(server: Server, clients: ThreadPoolExecutor) -> Round:
    """Milliseconds for each request: on the clock, and of each process's CPU time."""
    before, began = _cpu_seconds(server), time.perf_counter()
    for reasons in clients.map(partial(_ask, server), range(CLIENTS)):
        if reasons != ["length"]:
            raise RuntimeError(f"a request ended with {reasons}; see {server.log}")
    seconds = {"wall": time.perf_counter() - began}
    cpu = {f"cpu {name}": now - before[name] for name, now in _cpu_seconds(server).items()}
    seconds |= {"cpu": sum(cpu.values()), **cpu}
    return {f"{key} ms": 1000 * each / CLIENTS for key, each in seconds.items()}


def _ask(server: Server, number: int) -> list[str]:
    prompt = random.Random(number).choices(range(100, 1000), k=_PROMPT_TOKENS)
    return Stream(server, **generation(_NEW_TOKENS, input_ids=prompt)).finish_reasons()


def _cpu_seconds(server: Server) -> dict[str, float]:
    # The clock of a process's CPU time, as clock_getcpuclockid gives it. /proc counts in 10 ms.
    processes = processes_of(server).items()
    return {name: time.clock_gettime(~each.pid << 3 | 2) for name, each in processes}
