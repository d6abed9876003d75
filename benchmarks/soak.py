"""A patched CPU server under mixed requests, aborts and disconnects: what stays behind."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tools.server import Server
from tools.traffic import Stream, fast_server, generation, processes_of, states_at_sigterm, status

RELEASE, CLIENTS, REQUESTS, ROUNDS = "0.5.12", 32, 20_000, 10
_SHORT, _ENDLESS, _CONTEXT = 3, 2000, 2048
ARGUMENTS = (
    f"--context-length={_CONTEXT}",
    "--max-total-tokens=65536",
    "--max-running-requests=24",  # Fewer than the clients, so that aborts meet the queue too.
    "--log-level-http=warning",
)


def measure(folder: Path, requests: int = REQUESTS) -> dict[str, Any]:
    ends = [turn * requests // ROUNDS for turn in range(ROUNDS + 1)]
    with fast_server(RELEASE, folder, *ARGUMENTS) as server:
        server.wait_until_ready()
        return soak(server, map(range, ends, ends[1:]))


def soak(server: Server, rounds: Iterable[range]) -> dict[str, Any]:
    """Each round holds the numbers of its requests. Ends the server, which needs ARGUMENTS."""
    outcomes: Counter[str] = Counter()
    resident_mib = []
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        for numbers in rounds:
            outcomes.update(clients.map(lambda number: _ask(server, number), numbers))
            processes = processes_of(server).items()
            resident_mib.append({name: each.memory_info().rss >> 20 for name, each in processes})
    return {
        "seconds": round(time.perf_counter() - began),
        "outcomes": dict(sorted(outcomes.items())),
        "resident_mib": {name: [each[name] for each in resident_mib] for name in resident_mib[0]},
        "states_left": states_at_sigterm(server),
    }


def _ask(server: Server, number: int) -> str:
    draw = random.Random(number)
    kind = draw.choice(_KINDS)
    prompt = draw.choices(range(100, 1000), k=draw.randint(1, 24))
    fields = {"rid": f"job-{number}", "n": draw.choice((1, 1, 1, 3)), "input_ids": prompt}
    return f"{kind.__name__.lstrip('_')}: {kind(server, fields)}"


def _whole(server: Server, fields: dict[str, Any]) -> object:
    return status(server, "/generate", **generation(_SHORT, **fields))


def _batch(server: Server, fields: dict[str, Any]) -> object:
    return _whole(server, fields | {"n": 1, "input_ids": [fields["input_ids"]] * 2})


def _chat(server: Server, fields: dict[str, Any]) -> object:
    messages = [{"role": "user", "content": fields["rid"]}]
    return status(server, "/v1/chat/completions", messages=messages, max_tokens=2, n=fields["n"])


def _refused(server: Server, fields: dict[str, Any]) -> object:
    return _whole(server, fields | {"input_ids": [1000] * (_CONTEXT + 1)})


def _streamed(server: Server, fields: dict[str, Any]) -> object:
    return _reasons(Stream(server, **generation(_SHORT, **fields)))


def _aborted_at_once(server: Server, fields: dict[str, Any]) -> object:
    stream = Stream(server, **generation(_ENDLESS, **fields))
    server.post("/abort_request", rid=fields["rid"])
    return _reasons(stream)


def _aborted_running(server: Server, fields: dict[str, Any]) -> object:
    (stream := Stream(server, **generation(_ENDLESS, **fields))).read()
    server.post("/abort_request", rid=fields["rid"])
    return _reasons(stream)


def _left_at_once(server: Server, fields: dict[str, Any]) -> object:
    Stream(server, **generation(_ENDLESS, **fields)).leave()
    return "left"


def _left_running(server: Server, fields: dict[str, Any]) -> object:
    (stream := Stream(server, **generation(_ENDLESS, **fields))).read()
    stream.leave()
    return "left"


def _reasons(stream: Stream) -> str:
    return " ".join(sorted(set(stream.finish_reasons())))


_KINDS: tuple[Callable[[Server, dict[str, Any]], object], ...] = (
    _whole,
    _batch,
    _chat,
    _refused,
    _streamed,
    _aborted_at_once,
    _aborted_running,
    _left_at_once,
    _left_running,
)
