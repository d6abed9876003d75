"""rl-control in SGLang's real scheduler loop. `test_trainer_calls.py` has it over HTTP."""

import pytest
from stepping import cases_of, outcomes_on, run_cases
from support import MAIN

from tools.environments import NEWEST

pytestmark = pytest.mark.sglang
ON_TWO_RANKS = [
    "a_file_cut_on_one_rank",
    "a_wrong_shape_on_one_rank",
    "bad_tensors_on_one_rank",
    "a_release_with_one_rank_busy",
]


@pytest.mark.parametrize(("release", "case"), cases_of("rl-control"))
def test_a_call_is_answered_rightly_only_with_the_fix(release, case):
    outcomes = outcomes_on(release)
    assert outcomes["on"][case] is True
    assert outcomes["off"][case] is not True


@pytest.mark.slow
def test_two_ranks_act_alike_when_only_one_has_cause():
    """Not without the fix, as one rank would die and the other wait for it."""
    environ = {"ONLY_WITH_FIXES": "1", "SGLANG_CPU_OMP_THREADS_BIND": "0|0"}
    # The ranks then talk over gloo alone.
    environ |= {"SGLANG_NCCL_SO_PATH": "/nonexistent", "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0"}
    outcomes = run_cases(MAIN, ON_TWO_RANKS, "--tp-size=2", **environ)
    assert outcomes["on"] == dict.fromkeys(ON_TWO_RANKS, True)


@pytest.mark.slow
@pytest.mark.parametrize("release", [MAIN, NEWEST])
def test_deepseeks_own_loader_is_undone(release):
    """It loads in a pool of threads, fuses two tensors, and derives weights from others."""
    case = "another_models_loader"
    outcomes = run_cases(release, [case], model="tiny-deepseek", ONLY_WITH_FIXES="1")
    assert outcomes["on"] == {case: True}
