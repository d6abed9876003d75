"""Servers of several ranks on one real GPU, with the SGLang installed for this Python."""

import importlib.metadata

import pytest
from support import require_gpu

from benchmarks.__main__ import run
from benchmarks.rank_cases import CASES

pytestmark = pytest.mark.gpu
STOCK_IS_WRONG = {"ep-compiled", "fused-ep-and-tp", "fault-deepgemm", "late-failure-eager"}
STOCK_DIES = {
    "ep-compiled-first",
    "fault-slow-load",
    "late-failure-compiled",
    "late-failure-prefill-graphs",
}
STOCK_HANGS = {"fused-workspace-fails", "fused-workspace-hangs"}


def outcomes(who, folder, monkeypatch):
    require_gpu()
    if importlib.metadata.version("sglang") not in {case.release for case in CASES.values()}:
        pytest.skip("needs SGLang 0.5.10 or 0.5.12")
    monkeypatch.setenv("RANKS_CASES", f":{who}")
    results = run("ranks", folder)
    names = [name for name in CASES if f"{name}:{who}" in results]
    assert names
    return [(n, results[f"{n}:{who}"], 0.2 if "fp8" in CASES[n].model else 0.1) for n in names]


def test_no_layout_and_no_fault_gives_a_wrong_answer_or_a_hang(tmp_path, monkeypatch):
    for name, fixed, rounding in outcomes("sglfix", tmp_path, monkeypatch):
        if name in STOCK_HANGS:
            assert fixed["ends"] and "is not ready after" in " ".join(fixed["said"]), name
        else:
            assert fixed["same_tokens"] and fixed["largest_logprob_gap"] < rounding, name
            assert fixed["distinct_tokens"] > 20, name
        if name == "nodes-prefill-graphs":
            assert fixed["actions"]["sizes captured"] == 2


def test_stock_fails_where_it_is_known_to(tmp_path, monkeypatch):
    for name, stock, rounding in outcomes("stock", tmp_path, monkeypatch):
        if name in STOCK_HANGS:
            assert (stock["serves"], stock["ends"]) == (False, False), name
        elif name == "llama-fp8":
            assert stock["distinct_tokens"] == 1
        elif name in STOCK_IS_WRONG:
            assert stock["largest_logprob_gap"] > 3 * rounding, name
        else:
            assert stock["serves"] == (name not in STOCK_DIES), name
