"""Llama, with `return_hidden_states` alternating between requests."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.gpu import Reply, ask, flush_cache, gpu_memory_mib, logprob_gap, prompt, start
from tools.models import checkpoint
from tools.server import FIXED, STOCK, Server

_REQUESTS = {"stock": 12, "sglfix": 200}  # Stock would fill the GPU long before 200.
_GRAPHS = "--cuda-graph-max-bs=160"


def measure(folder: Path) -> dict[str, Any]:
    model = checkpoint("llama", folder)
    with (
        start(STOCK, model, folder / "stock.log", _GRAPHS) as stock,
        start(FIXED, model, folder / "sglfix.log", _GRAPHS) as fixed,
    ):
        stock.wait_until_ready()
        fixed.wait_until_ready()
        results: dict[str, Any] = {}
        replies = {}
        for name, server in {"stock": stock, "sglfix": fixed}.items():
            results[name], replies[name] = _exercise(server, _REQUESTS[name])
        pairs = list(zip(replies["stock"], replies["sglfix"], strict=False))
        return results | {
            "same_tokens": all(a.tokens == b.tokens for a, b in pairs),
            "same_hidden_states": all(a.hidden_states == b.hidden_states for a, b in pairs),
            "replies_with_hidden_states": sum(bool(b.hidden_states) for b in replies["sglfix"]),
            "actions": fixed.scheduler_status()["fixes"]["graph-eviction"]["actions"],
        }


def _exercise(server: Server, requests: int) -> tuple[dict[str, Any], list[Reply]]:
    long_prompt = prompt(0, 512)

    def long_request() -> Reply:
        return ask(server, long_prompt, 1500)

    def read_its_cache() -> Reply:
        return ask(server, long_prompt + prompt(1, 4), 8)

    undisturbed, clean_cache = long_request(), read_its_cache()
    flush_cache(server)
    # A wide batch leaves its KV slots in the graph inputs. The long prompt then gets those slots.
    server.generate(2, input_ids=[prompt(seed, 1) for seed in range(128)])
    flush_cache(server)
    before = gpu_memory_mib(server)

    with ThreadPoolExecutor(1) as background:
        in_flight = background.submit(long_request)
        time.sleep(undisturbed.seconds / 5)
        first_toggle = ask(server, prompt(2, 4), 4, logprobs=False, return_hidden_states=True)
        overlapped = not in_flight.done()
    cache_after = read_its_cache()

    replies = [
        ask(server, prompt(200 + index, 4), 4, logprobs=False, return_hidden_states=index % 2 == 0)
        for index in range(requests)
    ]
    return {
        "requests": requests,
        "growth_mib": gpu_memory_mib(server) - before,
        "first_toggle_s": first_toggle.seconds,
        "median_request_s": statistics.median(reply.seconds for reply in replies),
        "mean_request_s": statistics.mean(reply.seconds for reply in replies),
        "in_flight": {
            "overlapped": overlapped,
            "same_tokens": in_flight.result().tokens == undisturbed.tokens,
            "largest_logprob_gap": logprob_gap(in_flight.result(), undisturbed),
            "kv_cache_logprob_gap": logprob_gap(cache_after, clean_cache),
        },
    }, replies
