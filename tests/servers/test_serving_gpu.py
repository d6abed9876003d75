"""The serving fixes on a real GPU, stock beside sglfix. SERVING_CASES picks cases."""

import pytest
from test_answers import (
    assert_has_the_defects,
    assert_penalties_are_right,
    assert_stops_and_text_are_right,
)
from test_gpu import measured

from benchmarks.serving_cases import MOE
from tools.models import CONFIGS

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("serving")]
# In bf16, a batch of another shape rounds in other places. Another token's row is off by over 1.
ROUNDING, ANOTHER_ROW = 0.2, 0.6


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return measured("serving", tmp_path_factory.mktemp("serving"))


def result_of(results, name, dies_of=None):
    if name not in results:
        pytest.skip("not among SERVING_CASES")
    failure = results[name].get("failure")
    if dies_of:
        assert failure and any(dies_of in each for each in failure["server_errors"]), results[name]
    else:
        assert not failure, failure
    return results[name]


def assert_neighbour_is_undisturbed(result):
    assert result["neighbour_ran_throughout"]
    assert not result["neighbour_got_some"]


def test_stops_text_and_penalties(results):
    fixed = result_of(results, "answers:sglfix")
    assert_stops_and_text_are_right(fixed)
    assert_penalties_are_right(fixed)
    assert_has_the_defects(result_of(results, "answers:stock"))


@pytest.mark.parametrize("kind", ["string", "token", "token before the limit"])
def test_stops_within_a_speculative_step(results, kind):
    fixed, stock = (result_of(results, f"speculative:{who}") for who in ("sglfix", "stock"))
    assert min(fixed["tokens_a_step"], stock["tokens_a_step"]) > 2
    assert fixed[kind]["asked"] >= 6
    assert fixed[kind]["examples"] == []
    assert bool(stock[kind]["wrong"]) == (kind != "token")


def test_routed_experts_reach_only_their_request(results):
    fixed = result_of(results, "experts:sglfix")
    assert fixed["distinct_experts"] > 2 * CONFIGS[MOE]["num_experts_per_tok"]
    assert fixed["same_experts"]
    assert_neighbour_is_undisturbed(fixed)
    assert result_of(results, "experts:stock", dies_of="IndexError")["distinct_experts"]


def test_hidden_states_reach_only_their_request(results):
    fixed = result_of(results, "hidden-states:sglfix")
    assert fixed["rows_of_others"] == fixed["rows_missing"] == 0
    assert max(fixed["gap_after_a_cache_hit"], fixed["gap_beside_a_stream"]) < ROUNDING
    assert_neighbour_is_undisturbed(fixed)
    stock = result_of(results, "hidden-states:stock", dies_of="IndexError")
    assert stock["rows_of_others"] > 0
    assert stock["gap_after_a_cache_hit"] > ANOTHER_ROW


def test_logprobs_reach_only_their_request(results):
    fixed = result_of(results, "logprobs:sglfix")
    assert fixed["retractions"]
    assert fixed["short_replies"] == 0
    assert max(fixed["prompt_gap"], fixed["gap_beside_a_stream"]) < ROUNDING
    assert_neighbour_is_undisturbed(fixed)
    stock = result_of(results, "logprobs:stock", dies_of="has no attribute 'tolist'")
    assert stock["prompt_gap"] > ANOTHER_ROW
    assert stock["short_replies"]


def test_image_embeddings_do_not_outlive_a_weight_update(results):
    fixed, stock = (result_of(results, f"images:{who}") for who in ("sglfix", "stock"))
    assert fixed["gap"] < ROUNDING
    assert min(stock["gap"], fixed["gap_to_old_weights"]) > ANOTHER_ROW


def test_a_trainer_s_calls_at_the_wrong_time_get_answers(results):
    fixed = result_of(results, "trainer:sglfix")
    assert fixed["releases"] == fixed["resumes"] == [200, 200]
    assert fixed["while_released"] == [400, 400]
    assert fixed["update_to_other"] == fixed["update_to_first"] == 200
    assert fixed["gap_of_first"] == 0 and fixed["gap_of_other"] > ANOTHER_ROW
    assert (fixed["tensors_that_misfit"], fixed["gap_of_misfit"]) == (400, 0)
    assert fixed["tensors_that_fit"] == 200 and fixed["gap_of_fit"] > ANOTHER_ROW


def test_a_soak_leaves_no_state_and_flat_memory(results):
    soak = result_of(results, "soak:sglfix")
    assert soak["states_left"] == 0
    assert set(soak["outcomes"]) == {
        *(f"{kind}: 200" for kind in ("whole", "batch", "chat")),
        "refused: 400",
        "streamed: length",
        *(f"aborted_{when}: abort" for when in ("at_once", "running")),
        *(f"left_{when}: left" for when in ("at_once", "running")),
    }
    for name, mib in soak["resident_mib"].items():
        assert len(mib) >= 4
        # The first half loads kernels and fills caches.
        assert mib[-1] < 1.02 * mib[len(mib) // 2], name
