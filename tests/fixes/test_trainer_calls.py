"""request-isolation and rl-control over HTTP, on one real server with the default scheduler."""

import json
import os
import re
import shutil
import time
from contextlib import contextmanager

import psutil
import pytest
import requests
from support import MAIN, off_and_on, run_code

from tools import ROOT
from tools.cpu_server import chat_model, cpu_server
from tools.environments import python_for
from tools.releases import source_of

pytestmark = pytest.mark.sglang
PROMPT, OTHER = list(range(2000, 2006)), list(range(1000, 1010))
KV_CACHE = {"tags": ["kv_cache"]}
WITH_MSGSPEC = "0.5.16"
"""From 0.5.15, a reply carries only the fields that its class declares."""


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(MAIN, marks=pytest.mark.xdist_group("trainer")),
        pytest.param(WITH_MSGSPEC, marks=[pytest.mark.xdist_group("trainer"), pytest.mark.slow]),
    ],
)
def server(request, tmp_path_factory):
    with serving(request.param, tmp_path_factory.mktemp("trainer")) as server:
        yield server


@contextmanager
def serving(release, folder, *more, **environ):
    paths = [ROOT / "tests/checkpoint_stand_ins/memory_saver"]
    paths += [source_of(release)] * (release != MAIN)
    arguments = ["--enable-return-hidden-states", "--enable-cache-report", "--enable-memory-saver"]
    arguments += ["--max-total-tokens=8192", *more]
    environ |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "STAND_IN_GPU": str(folder)}
    with cpu_server(release, folder, *arguments, OMP_NUM_THREADS="1", **environ) as server:
        server.wait_until_ready()
        yield server


@contextmanager
def stream(server, new_tokens=4000):
    """A request that is decoding. Yields its later chunks, and aborts what is left of it."""
    sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    body = {"rid": "stream", "input_ids": OTHER, "sampling_params": sampling, "stream": True}
    with requests.Session() as http:
        http.trust_env = False
        lines = http.post(f"{server.url}/generate", json=body, stream=True).iter_lines()
        chunks = (json.loads(line[5:]) for line in lines if line.startswith(b"data: {"))
        next(chunks)
        yield chunks
        server.post("/abort_request", rid="stream")
        list(chunks)
    flush(server)


def flush(server):
    server.post("/flush_cache?timeout=60")


def refusal(server, path, **body):
    with pytest.raises(requests.HTTPError) as error:
        server.post(path, **body)
    assert error.value.response.status_code == 400
    return error.value.response.text


def scores(server):
    reply = server.generate(3, input_ids=PROMPT, return_logprob=True, token_ids_logprob=[5, 6])
    return [each[0] for step in reply["meta_info"]["output_token_ids_logprobs"] for each in step]


def is_released(server):
    return any(server.log.parent.glob("released-*"))


def test_a_cache_hit_does_not_take_its_neighbours_hidden_states(server):
    flush(server)
    alone = server.generate(1, input_ids=PROMPT, return_hidden_states=True)
    flush(server)
    server.generate(1, input_ids=OTHER[:8])
    cached, fresh = server.generate(1, input_ids=[OTHER, PROMPT], return_hidden_states=True)
    assert len(cached["meta_info"]["hidden_states"][0]) == 2
    rows = [each["meta_info"]["hidden_states"][0] for each in (fresh, alone)]
    assert rows[0] == [pytest.approx(row, abs=0.05) for row in rows[1]]


def test_hidden_states_and_scores_reach_only_the_request_that_asked(server):
    expected = scores(server)
    with stream(server, 150) as chunks:
        reply = server.generate(3, input_ids=PROMPT, return_hidden_states=True)
        assert len(reply["meta_info"]["hidden_states"]) == 3
        assert scores(server) == pytest.approx(expected, abs=0.05)
        about = [chunk["meta_info"] for chunk in chunks]
    assert about[-1]["completion_tokens"] == 150
    assert not any("hidden_states" in each for each in about)


def test_only_equal_salts_and_keys_share_the_cache(server):
    def is_cached(salt, key):
        body = {"model": "m", "prompt": OTHER, "max_tokens": 1}
        usage = server.post("/v1/completions", cache_salt=salt, extra_key=key, **body).json()[
            "usage"
        ]
        return bool((usage["prompt_tokens_details"] or {}).get("cached_tokens"))

    pairs = [("ab", "c"), ("a", "bc"), ("abc", None), ("a", "bc")]
    assert [is_cached(*pair) for pair in pairs] == [False, False, False, True]


def test_a_stream_outlasts_an_update_and_a_release_under_a_retract_pause(server):
    expected = server.generate(100, input_ids=OTHER)["text"]
    with stream(server, 100) as chunks:
        server.post("/pause_generation", mode="retract")
        server.post("/update_weights_from_disk", model_path=str(chat_model()))
        server.post("/release_memory_occupation", **KV_CACHE)
        assert is_released(server)
        server.post("/resume_memory_occupation", **KV_CACHE)
        server.post("/continue_generation", torch_empty_cache=False)
        assert list(chunks)[-1]["text"] == expected


def test_an_update_under_a_pause_in_place_asks_for_a_flush(server):
    with stream(server):
        server.post("/pause_generation", mode="in_place")
        answer = refusal(server, "/update_weights_from_disk", model_path=str(chat_model()))
        server.post("/continue_generation", torch_empty_cache=False)
    assert "/flush_cache" in answer


def test_a_release_while_busy_is_a_400(server):
    with stream(server):
        assert "in flight" in refusal(server, "/release_memory_occupation", **KV_CACHE)
    assert not is_released(server)


def test_a_release_or_a_resume_may_be_repeated(server):
    flush(server)
    for call in ("resume", "release", "release", "resume", "resume"):
        server.post(f"/{call}_memory_occupation", **KV_CACHE)
        assert is_released(server) == (call == "release")
    assert len(scores(server)) == 6


def test_a_request_is_refused_until_the_memory_is_back(server):
    flush(server)
    expected = scores(server)
    flush(server)
    server.post("/release_memory_occupation", **KV_CACHE)
    for prompt in (PROMPT, [PROMPT, OTHER]):
        assert "released its memory for kv_cache" in refusal(server, "/generate", input_ids=prompt)
    assert "released" in refusal(server, "/v1/completions", model="m", prompt="Hi")
    server.post("/resume_memory_occupation", **KV_CACHE)
    assert scores(server) == expected


@pytest.mark.slow
@pytest.mark.parametrize("release", [MAIN, WITH_MSGSPEC])
def test_without_the_fix_a_request_runs_over_released_memory(release, tmp_path):
    """A CPU's memory stays mapped. On a GPU this is an illegal address."""
    with serving(release, tmp_path, SGLFIX_RL_CONTROL="off") as server:
        flush(server)
        server.post("/release_memory_occupation", **KV_CACHE)
        assert len(scores(server)) == 6 and is_released(server)


@pytest.mark.slow
@off_and_on
def test_every_tokenizer_worker_refuses_until_the_memory_is_back(toggle, tmp_path):
    """The workers share a socket, so a stopped one leaves each call to the other."""
    with serving(MAIN, tmp_path, "--tokenizer-worker-num=2", SGLFIX_RL_CONTROL=toggle) as server:
        first, second = http_workers(server)
        with stopped(second):
            expected = scores(server)
        with stopped(first):
            assert len(scores(server)) == 6
            flush(server)
            server.post("/release_memory_occupation", **KV_CACHE)
        for other in (first, second):
            with stopped(other):
                if toggle != "off":
                    assert "released its memory" in refusal(server, "/generate", input_ids=PROMPT)
                else:
                    assert len(scores(server)) == 6 and is_released(server)
        with stopped(second):
            server.post("/resume_memory_occupation", **KV_CACHE)
        with stopped(first):
            assert scores(server) == pytest.approx(expected, abs=0.05)


def http_workers(server):
    for _ in range(120):
        if server.output().count("Application startup complete") == 2:
            break
        time.sleep(1)
    pids = re.findall(r"Started server process \[(\d+)\]", server.output())
    return [psutil.Process(int(pid)) for pid in pids]


@contextmanager
def stopped(worker):
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def test_tensors_that_do_not_fit_leave_the_old_weights(server):
    code = """
        import base64, pickle, torch
        tensors = [("model.norm.weight", torch.ones(size) * 3) for size in (256, 3)]
        print(base64.b64encode(pickle.dumps(tensors)).decode())
    """
    causes = {run_code(python_for(MAIN), code).stdout.strip(): "model.norm.weight"}
    causes["dGV4dA=="] = "cannot be read"
    flush(server)
    expected = scores(server)
    for payload, cause in causes.items():
        body = {"serialized_named_tensors": [payload]}
        assert cause in refusal(server, "/update_weights_from_tensor", **body)
    flush(server)
    assert scores(server) == expected


def test_a_cut_file_or_a_missing_folder_leaves_the_old_weights(server, tmp_path):
    flush(server)
    expected = scores(server)
    weights = shutil.copy(chat_model() / "model.safetensors", tmp_path)
    os.truncate(weights, 1_000_000)
    causes = {tmp_path: "model.safetensors is cut", tmp_path / "gone": "no such folder"}
    for folder, cause in causes.items():
        assert cause in refusal(server, "/update_weights_from_disk", model_path=str(folder))
    flush(server)
    assert scores(server) == expected
