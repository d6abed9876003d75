"""penalties in SGLang's real scheduler loop, against the definition of each penalty.

tests/servers/test_answers.py has drawn mixes and min_new_tokens on whole servers.
"""

import pytest
from stepping import run_cases
from support import one_quick, ran_on_cpu

from tools.cpu_server import chat_model
from tools.forced_answers import right_answer

pytestmark = pytest.mark.sglang
FIX = "penalties"
CASES = [
    "additive_penalties",
    "repetition_penalties",
    "penalties_in_mixed_batches",
    "penalties_after_retractions",
]


def wrong_cases(release, *arguments):
    """With the fix off and on, the cases in which some token or logprob is wrong."""
    model = f"--model-path={chat_model('tiny-flat')}"
    outcomes = run_cases(release, CASES, model, "--enable-mixed-chunk", *arguments)
    return [
        {case for case, answers in outcomes[toggle].items() if not are_right(answers)}
        for toggle in ("off", "on")
    ]


def are_right(answers):
    assert isinstance(answers, list), answers
    for params, tokens, logprobs in answers:
        right_tokens, right_logprobs = right_answer(params)
        if tokens != right_tokens:
            return False
        if params["return_logprob"] and logprobs != pytest.approx(right_logprobs, abs=1e-3):
            return False
    return True


@pytest.mark.parametrize("release", one_quick(ran_on_cpu(FIX, "penalty-lag")))
def test_under_overlap_penalties_are_right_only_with_the_fix(release):
    assert wrong_cases(release) == [set(CASES), set()]


@pytest.mark.slow
def test_without_overlap_the_other_defects_show_only_with_the_fix_off():
    release = ran_on_cpu(FIX, "repetition-ignored")[-1]
    off, on = wrong_cases(release, "--disable-overlap-schedule")
    assert (off, on) == (set(CASES) - {"additive_penalties"}, set())
