"""Aborts, disconnects and LoRA requests, all on one real server. Each case returns what it saw."""

import json
import struct
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest
import requests
from support import MAIN

from tools import ROOT
from tools.models import CONFIGS
from tools.traffic import Stream, fast_server, generation, states_at_sigterm, status

on_one_worker = pytest.mark.xdist_group("lifecycle")
SLOTS, CHUNK = 4, 64
ENDLESS, LONG = 4000, 250
"""Tokens: more than any case waits for, and enough to outlast an abort's way to the scheduler."""


def generate(server, *arguments, **fields):
    return status(server, "/generate", **generation(*arguments, **fields))


def running(server, *arguments, **fields):
    stream = Stream(server, **generation(*arguments, **fields))
    stream.read()
    return stream


def abort(server, rid):
    server.post("/abort_request", rid=rid)


def abort_all(server):
    server.post("/abort_request", abort_all=True)


def outwait_late_abort(server):
    """SGLang's own abort comes 2 s after a stream's end. A pause waits for it at no cost."""
    server.post("/pause_generation", mode="in_place")
    time.sleep(3)
    server.post("/continue_generation")
    generate(server, 5)


def abort_of_one_id(server):
    other, meant = running(server, LONG, "job-10"), running(server, ENDLESS, "job-1")
    abort(server, "job-1")
    return meant.finish_reasons() + other.finish_reasons()


def abort_by_prefix(server):
    streams = [running(server, LONG, rid) for rid in ("step1-a", "step1b", "step10-a")]
    abort(server, "step1")
    return [reason for stream in streams for reason in stream.finish_reasons()]


def abort_after_the_end(server):
    generate(server, 1, "try")
    retry = running(server, LONG, "try-again")
    abort(server, "try")
    return retry.finish_reasons()


def abort_of_samples(server):
    samples = running(server, LONG, "samples", n=2)
    abort(server, "samples")
    return samples.finish_reasons()


def abort_before_the_scheduler_has_it(server):
    server.post("/pause_generation", mode="in_place")
    held = Stream(server, **generation(LONG, "early"))
    abort(server, "unknown")  # By its answer the request has begun.
    abort(server, "early")
    server.post("/continue_generation")
    return held.finish_reasons()


def reuse_after_a_stream(server):
    Stream(server, **generation(2, "turn")).finish_reasons()
    second = running(server, ENDLESS, "turn")
    outwait_late_abort(server)
    is_alive = generate(server, 1, "turn") == 400
    abort(server, "turn")
    second.finish_reasons()
    return "runs" if is_alive else "aborted"


def reuse_after_samples(server):
    return [generate(server, 2, "several", n=3), generate(server, 2, "several_1")]


def reuse_after_a_refusal(server):
    return [generate(server, 100_000, "refused"), generate(server, 2, "refused")]


def reuse_after_an_abort_in_the_queue(server):
    others = [running(server, ENDLESS) for _ in range(SLOTS)]
    queued = Stream(server, **generation(2, "queued"))
    abort(server, "unknown")
    abort(server, "queued")
    reasons = queued.finish_reasons()
    abort_all(server)
    for stream in others:
        stream.finish_reasons()
    return [*reasons, generate(server, 2, "queued")]


def disconnect_from_a_stream(server):
    return _leave(server, running(server, ENDLESS))


def disconnect_from_samples(server):
    return _leave(server, running(server, ENDLESS, n=2))


def _leave(server, stream):
    stream.leave()
    generate(server, LONG)
    outwait_late_abort(server)
    is_idle = any(status(server, "/flush_cache") == 200 for _ in range(5))
    abort_all(server)
    return "idle" if is_idle else "decoding"


def batch_that_tokenizes_slowly(server):
    return generate(server, 1, text=["Hello", *["counterintuitively"] * 200])


def unload_after_samples(server):
    return _unload(server, "sampled", generate(server, 2, n=2, lora_path="sampled"))


def unload_after_a_refusal(server):
    return _unload(server, "refused", generate(server, 100_000, lora_path="refused"))


def _unload(server, adapter, answer):
    pool = ThreadPoolExecutor(1)
    unloading = pool.submit(status, server, "/unload_lora_adapter", lora_name=adapter)
    pool.shutdown(wait=False)
    generate(server, LONG)  # A clock that slows down with the server.
    return [answer, unloading.result() if unloading.done() else "hangs"]


def adapter_beside_a_chunked_prompt(server):
    prompts = [list(range(100, 100 + CHUNK + 10)), [5, 6, 7]]
    try:
        return generate(server, 2, input_ids=prompts, lora_path=["first", "second"])
    except requests.ConnectionError:
        return "dies" if "in fetch_new_loras" in server.output() else server.output()


def sigterm(server):
    return "waits for leftovers" if states_at_sigterm(server) else "drains"


CASES = [
    abort_of_one_id,
    abort_by_prefix,
    abort_after_the_end,
    abort_of_samples,
    abort_before_the_scheduler_has_it,
    reuse_after_a_stream,
    reuse_after_samples,
    reuse_after_a_refusal,
    reuse_after_an_abort_in_the_queue,
    disconnect_from_a_stream,
    disconnect_from_samples,
    batch_that_tokenizes_slowly,
]


def cases_for(release, toggle):
    """A case that ends the server comes last."""
    if release != MAIN:
        return [*CASES, sigterm]
    endings = [adapter_beside_a_chunked_prompt, sigterm]
    if toggle == "off":  # The leftover states keep the server up after SIGTERM.
        endings.reverse()
    return [*CASES, unload_after_samples, unload_after_a_refusal, *endings]


@cache
def outcomes(release, toggle):
    """By the name of the case, with both request-lifecycle and lora-cap at that toggle."""
    with tempfile.TemporaryDirectory() as folder, serve(release, toggle, Path(folder)) as server:
        server.wait_until_ready()
        return {case.__name__: case(server) for case in cases_for(release, toggle)}


def serve(release, toggle, folder):
    arguments = ["--max-total-tokens=20000", f"--max-running-requests={SLOTS}"]
    arguments += [f"--chunked-prefill-size={CHUNK}", "--enable-dynamic-batch-tokenizer"]
    environ = {"SGLFIX_REQUEST_LIFECYCLE": toggle, "SGLFIX_LORA_CAP": toggle}
    if release == MAIN:
        arguments += ["--lora-backend=torch_native", "--max-loras-per-batch=1", "--lora-paths"]
        arguments += [f"{name}={write_adapter(folder / name)}" for name in _ADAPTERS]
        environ["PYTHONPATH"] = str(ROOT / "tests/unpinned")
    return fast_server(release, folder, *arguments, **environ)


_ADAPTERS = ("first", "second", "sampled", "refused")


def write_adapter(folder):
    """All zeros, in the safetensors format."""
    rank, width = 8, CONFIGS["tiny-narrow"]["hidden_size"]
    size = rank * width * 4
    header = {
        f"base_model.model.model.layers.0.self_attn.o_proj.lora_{half}.weight": {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [start, start + size],
        }
        for half, shape, start in (("A", [rank, width], 0), ("B", [width, rank], size))
    }
    text = json.dumps(header).encode()
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = struct.pack("<Q", len(text)) + text + bytes(2 * size)
    (folder / "adapter_model.safetensors").write_bytes(weights)
    return folder
