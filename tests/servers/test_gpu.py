"""Real servers on a real GPU, stock beside sglfix, with the SGLang installed for this Python."""

import importlib.metadata
import sys

import pytest
import support
from support import require_gpu

from benchmarks.__main__ import run
from benchmarks.load import fixes_by_group
from sglfix.matrix.catalog import load_catalog
from tools import ROOT

pytestmark = pytest.mark.gpu
# bf16 rounds a logit near 10 to a multiple of 0.06, and compiled kernels round in other places.
LOGPROB_TOLERANCE = 0.1
FP8_TOLERANCE = 0.2


def require(release="0.5.12"):
    require_gpu()
    if release not in (each.version for each in importlib.metadata.distributions(name="sglang")):
        pytest.skip(f"needs SGLang {release}")


def measured(scenario, folder, release="0.5.12"):
    require(release)
    return run(scenario, folder)


def test_capture_state(tmp_path):
    result = measured("capture-state", tmp_path)
    assert result["stock_dies_in_capture"]
    assert result["stock_no_recorder"]["largest_logprob_gap"] > 3 * LOGPROB_TOLERANCE
    assert result["sglfix"]["same_tokens"]
    assert result["sglfix"]["distinct_tokens"] > 200
    assert result["sglfix"]["largest_logprob_gap"] < LOGPROB_TOLERANCE
    assert result["expert_counts"]["sglfix"] == result["expert_counts"]["uncompiled"]
    assert sum(result["expert_counts"]["sglfix"]) >= 4 * (16 + 63) * 4


def test_hidden_states(tmp_path):
    result = measured("hidden-states", tmp_path, "0.4.6.post5")
    stock, fixed = result["stock"], result["sglfix"]
    assert stock["growth_mib"] > 1000
    assert stock["in_flight"]["kv_cache_logprob_gap"] > 0
    assert fixed["growth_mib"] <= 100
    assert result["same_tokens"]
    assert result["same_hidden_states"]
    assert result["replies_with_hidden_states"] == 100
    assert result["actions"]["evictions"] == 1
    assert fixed["in_flight"]["overlapped"]
    assert fixed["in_flight"]["same_tokens"]
    assert fixed["in_flight"]["largest_logprob_gap"] < LOGPROB_TOLERANCE
    assert fixed["in_flight"]["kv_cache_logprob_gap"] == 0


def test_weight_updates(tmp_path):
    result = measured("weight-updates", tmp_path)
    stock, fixed, with_draft = result["stock"], result["sglfix"], result["sglfix_with_draft"]
    assert stock["growth_mib_each"] > 20
    assert stock["kv_cache_logprob_gap"] > 0
    assert result["stock_with_draft_dies"]
    assert fixed["kv_cache_logprob_gap"] == 0
    first, second = stock["served"][:2]
    assert first != second
    assert fixed["growth_mib_each"] <= 2
    for server in (fixed, with_draft):
        # Use swings by about 12 MiB between the two checkpoints, so peaks are compared.
        assert max(server["memory_mib"][3:]) - max(server["memory_mib"][:3]) <= 2
        assert server["served"] == [first, second] * (server["updates"] // 2) + [first]


def test_deepgemm_warmup_misses_nothing_on_other_shapes(tmp_path):
    require()
    shapes = [
        "GEMM_NT_F8F8BF16:2560:5120:1",
        "GEMM_NT_F8F8BF16:4096:1408:1",
        "GROUPED_GEMM_NT_F8F8BF16_CONTIG:3072:4096:8",
        "GROUPED_GEMM_NT_F8F8BF16_MASKED:4096:1536:8",
    ]
    program = ROOT / "tests/programs/warm_up.py"
    environ = {"SGLANG_DG_CACHE_DIR": str(tmp_path), "THEN_SWEEP": "1"}
    outcome = support.last_json(support.run(sys.executable, program, *shapes, **environ))
    assert outcome["actions"] == {"kernels compiled": outcome["kernels"], "shapes warmed": 4}
    assert outcome["product_is_right"]
    assert outcome["missed"] == []


def test_deepgemm_guard(tmp_path):
    result = measured("deepgemm-guard", tmp_path)
    assert result["wrong-stock"]["largest_logprob_gap"] > 3 * FP8_TOLERANCE
    assert not result["crash-stock"]["serves"]
    assert not result["no-nvcc-stock"]["serves"]
    for name in ("healthy", "wrong", "crash", "no-nvcc"):
        assert result[name]["same_tokens"]
        assert result[name]["largest_logprob_gap"] < FP8_TOLERANCE
        assert ("fell back to cutlass" in result[name]["guard"]) == (name != "healthy")
    assert result["healthy"]["guard"]["canaries run"] == 1


def test_each_group_of_fixes_and_all_together_under_load(tmp_path):
    servers = measured("load", tmp_path)["servers"]
    lanes = {"all": load_catalog(), **fixes_by_group()}
    assert set(servers) == set(lanes)
    for name, server in servers.items():
        assert server["same_tokens"], name
        assert server["largest_logprob_gap"] < FP8_TOLERANCE, name
        assert set(server["fixes"]) == set(lanes[name])
        assert server["left"] == 0, name
    assert servers["all"]["fixes"]["graph-eviction"]["evictions"] == 1


def test_indexer_repair(tmp_path):
    result = measured("indexer-repair", tmp_path)
    assert result["memcheck"]["stock"]["first"] == "Invalid __global__ read of size 4"
    assert result["memcheck"]["sglfix"] == {"errors": 0, "first": None, "ends": True}
    assert result["logits"]["sglfix"] == result["logits"]["stock"]


def test_every_canary_passes_on_a_healthy_deepgemm(tmp_path):
    require()
    program = ROOT / "tests/programs/canaries.py"
    verdicts = support.last_json(
        support.run(sys.executable, program, DG_JIT_CACHE_DIR=str(tmp_path))
    )
    assert verdicts == {key: [False, True, ""] for key in ("dense", "experts", "indexer")}
