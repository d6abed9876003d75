"""Tokens a second of a model with Llama-8B's shape, stock and sglfix in alternating rounds."""

import itertools
import json
import sys
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu import prompt
from benchmarks.timing import compare_rounds
from tools.cpu_server import add_tokenizer
from tools.models import checkpoint
from tools.server import FIXED, STOCK, Server
from tools.traffic import generation


class Load(NamedTuple):
    clients: int
    prompt_tokens: int
    new_tokens: int
    rounds: int


_LOADS = {
    "decode, 256 clients": Load(256, 16, 256, rounds=20),
    "decode, one client": Load(1, 16, 64, rounds=12),
    "prefill": Load(1, 8000, 1, rounds=12),
    "short prefill": Load(1, 200, 1, rounds=40),
}
_ARGUMENTS = (
    "--attention-backend=triton",
    "--sampling-backend=pytorch",
    "--max-total-tokens=81920",
    "--mem-fraction-static=0.95",
    "--sleep-on-idle",
)
_seeds = itertools.count()


def measure(folder: Path) -> dict[str, Any]:
    model = add_tokenizer(checkpoint("llama-8b", folder))
    with ExitStack() as running:
        servers = {}
        for name, launcher in {"stock": STOCK, "sglfix": FIXED}.items():
            command = [sys.executable, *launcher, f"--model-path={model}", *_ARGUMENTS]
            servers[name] = running.enter_context(Server(command, folder / f"{name}.log"))
        for server in servers.values():
            server.wait_until_ready()
            _speed(server, _LOADS["decode, 256 clients"])  # Loads the kernels.
        return {name: _compare(name, servers) for name in _LOADS}


def _compare(name: str, servers: dict[str, Server]) -> dict[str, Any]:
    speeds: dict[str, list[float]] = {mode: [] for mode in servers}
    for number in range(_LOADS[name].rounds):
        for mode in sorted(servers, reverse=number % 2 == 0):
            speeds[mode].append(_speed(servers[mode], _LOADS[name]))
    result = compare_rounds(**speeds) | {"rounds": speeds}
    print(name, json.dumps(result), file=sys.stderr, flush=True)
    return result


def _speed(server: Server, load: Load) -> float:
    """One thread sends all requests, each on its own connection: threads would arrive unevenly."""
    # No prompt is sent twice, so none is in the prefix cache.
    prompts = [prompt(next(_seeds), load.prompt_tokens) for _ in range(load.clients)]
    bodies = [json.dumps(generation(load.new_tokens, input_ids=each)) for each in prompts]
    with ExitStack() as connected:
        address = server.url.removeprefix("http://")
        clients = [connected.enter_context(closing(HTTPConnection(address))) for _ in bodies]
        began = time.perf_counter()
        for client, body in zip(clients, bodies, strict=True):
            client.request("POST", "/generate", body, {"Content-Type": "application/json"})
        replies = [json.load(client.getresponse()) for client in clients]
        seconds = time.perf_counter() - began
    if any(reply["meta_info"]["completion_tokens"] != load.new_tokens for reply in replies):
        raise RuntimeError(f"a reply was cut short; see {server.log}")
    return round(load.clients * max(load.prompt_tokens, load.new_tokens) / seconds, 1)
