"""Starts a real SGLang server on loopback, talks to it, and stops it with all its workers."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import requests
from packaging.version import Version

from tools import ROOT

STOCK = ("-m", "sglang.launch_server")
FIXED = ("-m", "sglfix.launch_server")
_START_TIMEOUT_S = 900
_REQUEST_TIMEOUT_S = 300


class StartError(Exception):
    pass


def clean_environ(**extra: str) -> dict[str, str]:
    """This process's environment, without the developer's own settings of sglfix."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if "SGLFIX" not in name.upper() and name != "PYTHONDONTWRITEBYTECODE"
    }
    return kept | extra


# Runs with only Triton and torch kernels, and takes token ids, so a checkpoint needs no tokenizer.
PLAIN_ARGUMENTS = (
    "--skip-tokenizer-init",
    "--attention-backend=triton",
    "--sampling-backend=pytorch",
    "--grammar-backend=none",
    "--max-total-tokens=16384",
    "--mem-fraction-static=0.9",
)


def decode_graphs_only(release: str, largest_batch: int) -> list[str]:
    """The arguments for decode graphs and no prefill graphs, as that release spells them."""
    if Version(release) >= Version("0.5.14"):
        return [f"--cuda-graph-max-bs-decode={largest_batch}", "--disable-prefill-cuda-graph"]
    no_prefill = ["--disable-piecewise-cuda-graph"] if Version(release) >= Version("0.5.10") else []
    return [f"--cuda-graph-max-bs={largest_batch}", *no_prefill]


def free_port() -> int:
    """Below the ports that Linux hands out: a server binds its own only after minutes."""
    while True:
        port = random.SystemRandom().randrange(10000, 30000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Server:
    """Starts at once, so that several can start side by side. Use it in a `with` statement."""

    def __init__(self, command: Sequence[str | Path], log: Path, **environ: str) -> None:
        self.log = log
        self.headers: dict[str, str] = {}
        self._port = port = free_port()
        # SGLang would pick an ephemeral port for this, which a neighbour can take meanwhile.
        # Data-parallel replicas cannot share one.
        is_given = any("--dist-init-addr" in str(each) for each in command)
        has_replicas = "--dp=2" in command and "--enable-dp-attention" not in command
        rendezvous = (
            [] if is_given or has_replicas else [f"--dist-init-addr=127.0.0.1:{free_port()}"]
        )
        self.url = f"http://127.0.0.1:{port}"
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port), *rendezvous],
                env=clean_environ(PYTHONUNBUFFERED="1", **environ),
                cwd=log.parent,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def post(self, path: str, **body: Any) -> requests.Response:
        with requests.Session() as http:
            http.trust_env = False  # No proxy for loopback.
            http.headers.update(self.headers)
            response = http.post(self.url + path, json=body, timeout=_REQUEST_TIMEOUT_S)
        response.raise_for_status()
        return response

    def generate(self, new_tokens: int, **body: Any) -> dict[str, Any]:
        greedy = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        reply: dict[str, Any] = self.post("/generate", sampling_params=greedy, **body).json()
        return reply

    def status(self, *options: str) -> str:
        command = [sys.executable, "-m", "sglfix", "status", str(self.process.pid), *options]
        return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout

    def scheduler_status(self) -> dict[str, Any]:
        processes = json.loads(self.status("--json"))["processes"]
        schedulers = [each for each in processes if each["name"].startswith("sglang::scheduler")]
        return dict(schedulers[0])

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait_until_ready(
        self, seconds: float = _START_TIMEOUT_S, watch: Callable[[str], None] | None = None
    ) -> None:
        """`watch` is shown the output every 20 ms."""
        deadline = time.monotonic() + seconds
        # Without a warm-up, SGLang says that it is ready just before it listens.
        while "ready to roll" not in (output := self.output()) or not self._listens():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise StartError(f"the server did not start; {self.log} ends:\n{output[-6000:]}")
            if watch:
                watch(output)
            time.sleep(0.02 if watch else 0.2)
        if watch:
            watch(output)

    def _listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0
