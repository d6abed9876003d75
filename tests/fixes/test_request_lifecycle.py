import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lifecycle_cases import CASES, on_one_worker, outcomes
from support import LIGHTEST, MAIN, off_and_on, ran_on_cpu, run, slow

from sglfix.fixes.request_lifecycle.aborts import is_prefix
from tools import ROOT
from tools.environments import nearest_environment, python_for
from tools.releases import source_of

FIX = "request-lifecycle"
RIGHT = {
    "abort_of_one_id": ["abort", "length"],
    "abort_by_prefix": ["abort", "abort", "length"],
    "abort_after_the_end": ["length"],
    "abort_of_samples": ["abort", "abort"],
    "abort_before_the_scheduler_has_it": ["abort"],
    "reuse_after_a_stream": "runs",
    "reuse_after_samples": [200, 200],
    "reuse_after_a_refusal": [400, 200],
    "reuse_after_an_abort_in_the_queue": ["abort", 200],
    "disconnect_from_a_stream": "idle",
    "disconnect_from_samples": "idle",
    "batch_that_tokenizes_slowly": 200,
    "unload_after_samples": [200, 200],
    "unload_after_a_refusal": [400, 200],
    "sigterm": "drains",
}
WRONG = {
    "aborted-state": {"reuse_after_an_abort_in_the_queue": ["abort", 400]},
    "state-leak": {
        "reuse_after_samples": [200, 400],
        "reuse_after_a_refusal": [400, 400],
        "sigterm": "waits for leftovers",
    },
    "late-lookup": {"batch_that_tokenizes_slowly": 500},
    "zombie-stream": {"disconnect_from_samples": "decoding"},
    "missed-samples": {"abort_of_samples": ["length", "length"]},
    "late-abort": {"reuse_after_a_stream": "aborted"},
    "abort-prefix": {"abort_of_one_id": ["abort", "abort"]},
    "lora-count": {
        "unload_after_samples": [200, "hangs"],
        "unload_after_a_refusal": [400, "hangs"],
    },
}
RARE = [  # The case and its release, and then the outcome with the fix off and on.
    ("echo_after_the_end", LIGHTEST, "dies", "lives"),
    ("echo_after_the_end", MAIN, "dies", "lives"),
    ("echo_for_a_queued_stream", LIGHTEST, "waits", "abort"),
    ("echo_for_a_queued_stream", "0.5.4.post2", "dies", "abort"),
    ("abort_among_compiling_grammars", MAIN, ["job-1", "job-10"], ["job-1"]),
    ("abort_in_a_diffusion_queue", "0.5.16", ["job-1", "job-10"], ["job-1"]),
]
RELEASES = sorted({release for defect in WRONG for release in ran_on_cpu(FIX, defect)})


@on_one_worker
@pytest.mark.sglang
@pytest.mark.parametrize("release", [each if each == MAIN else slow(each) for each in RELEASES])
def test_every_request_ends_cleanly(release):
    seen = outcomes(release, "auto")
    cases = RIGHT if release == MAIN else ["sigterm", *(case.__name__ for case in CASES)]
    assert {case: seen[case] for case in cases} == {case: RIGHT[case] for case in cases}


@on_one_worker
@pytest.mark.slow
@pytest.mark.sglang
@pytest.mark.parametrize(
    ("defect", "release"), [(each, release) for each in WRONG for release in ran_on_cpu(FIX, each)]
)
def test_the_defect_shows_with_the_fix_off(defect, release):
    seen = outcomes(release, "off")
    assert {case: seen[case] for case in WRONG[defect]} == WRONG[defect]


@on_one_worker
@pytest.mark.slow
@pytest.mark.sglang
@pytest.mark.parametrize("release", ran_on_cpu(FIX, "zombie-stream"))
def test_a_single_stream_outlives_its_client_on_two_stock_releases(release):
    expected = "decoding" if release in ("0.5.18", "0.5.19") else "idle"
    assert outcomes(release, "off")["disconnect_from_a_stream"] == expected


@pytest.mark.slow
@pytest.mark.sglang
@off_and_on
@pytest.mark.parametrize("libraries", [LIGHTEST, MAIN])
def test_aborts_in_a_race_or_a_rare_queue(libraries, toggle):
    cases = [each for each in RARE if nearest_environment(each[1]) == libraries]
    arguments = [f"{case}:{source_of(release)}" for case, release, _, _ in cases]
    program = ROOT / "tests/programs/handle_aborts.py"
    environ = {"PYTHONPATH": str(ROOT), "SGLFIX_REQUEST_LIFECYCLE": toggle}
    result = run(python_for(libraries), program, *arguments, **environ)
    expected = [{"outcome": off if toggle == "off" else on} for _, _, off, on in cases]
    assert list(map(json.loads, result.stdout.splitlines())) == expected, result.stderr


@given(st.text("job-_", min_size=1), st.integers(0, 200), st.integers(0, 200), st.text("-_a"))
def test_a_prefix_never_cuts_a_number(stem, named, other, ending):
    rid = f"{stem}{other}{ending}"
    assert is_prefix(stem, rid)
    assert is_prefix(f"{stem}{named}", rid) == (named == other)
