"""Runs the cases of `programs/stepped_scheduler.py`, once for each release."""

import functools
import os
import tempfile
from pathlib import Path

import pytest
from support import MAIN, SimulatedGpu, last_json, ran_on_cpu, run

from tools import ROOT
from tools.cpu_server import chat_model
from tools.releases import source_of

CASES = {
    "request-isolation": {
        "hidden-rows": [
            "states_after_a_cache_hit",
            "states_after_a_last_chunk",
            "states_after_one_that_did_not_ask",
        ],
        "logprob-rows": ["logprobs_after_a_skipped_neighbour"],
        "pd-logprob-rows": ["logprobs_on_a_prefill_server"],
        "reply-lists": ["states_in_one_reply_of_three", "experts_in_one_reply_of_three"],
        "logprobs-short": ["output_logprobs_after_a_retraction"],
        "mixed-scores": ["scores_beside_a_plain_request", "prompt_scores_beside_prompt_logprobs"],
        "salt-ignored": ["different_keys", "different_keys_in_sessions"],
        "salt-joined": ["salts_that_join_alike"],
        "key-list": ["a_list_of_keys"],
        "key-joined": ["a_key_that_ends_in_an_adapters_id"],
        "stale-images": ["images_after_a_weight_update"],
    },
    "rl-control": {
        "update-busy": ["an_update_from_disk_while_busy", "an_update_from_tensors_while_busy"],
        "flush-retracted": ["an_update_under_a_retract_pause", "a_release_under_a_retract_pause"],
        "flush-in-prefill": ["a_flush_during_a_prefill"],
        "release-busy": ["a_release_while_busy"],
        "memory-twice": ["a_resume_with_nothing_released", "releases_that_overlap"],
        "update-while-released": [
            "files_for_released_weights",
            "tensors_for_released_weights",
            "a_broadcast_to_released_weights",
            "checkpoint_engine_and_released_weights",
        ],
        "session-while-released": ["a_session_on_released_weights"],
        "bad-files": ["a_checkpoint_cut_as_it_is_overwritten", "a_missing_shard"],
        "failed-load": ["a_wrong_shape", "a_read_that_fails_once", "a_load_that_never_begins"],
        "bad-tensors": [
            "a_tensor_of_a_wrong_shape",
            "tensors_are_let_go",
            "a_wrong_shape_in_a_bucket",
            "an_unknown_name_or_format",
            "tensors_that_cannot_be_read",
            "a_wrong_shape_in_a_thread_pool",
            "a_load_that_cannot_be_undone",
        ],
        "draft-tensors": ["tensors_for_an_ngram_server"],
        "ngram-files": ["files_for_an_ngram_server"],
    },
}
_NOT_IN_0_4 = {
    "experts_in_one_reply_of_three",
    "checkpoint_engine_and_released_weights",
    "an_update_from_tensors_while_busy",
    "tensors_for_released_weights",
    "a_broadcast_to_released_weights",
}
"""It has no routed experts or checkpoint-engine, and sends tensors to a GPU by its number."""
_ARGUMENTS = (
    "--skip-tokenizer-init",
    "--attention-backend=torch_native",
    "--sampling-backend=pytorch",
    "--grammar-backend=none",
    "--max-total-tokens=2048",
    "--mem-fraction-static=0.9",
    "--chunked-prefill-size=32",
)


def cases_of(fix):
    """Each case on each release that the record names as evidence."""
    return [
        pytest.param(
            release,
            case,
            marks=[pytest.mark.xdist_group(f"stepping-{release}")]
            + [pytest.mark.slow] * (release != MAIN),
        )
        for defect, cases in CASES[fix].items()
        for release in ran_on_cpu(fix, defect)
        for case in cases
        if not (release.startswith("0.4.") and case in _NOT_IN_0_4)
    ]


@functools.cache
def outcomes_on(release):
    """Both fixes share a run, as starting a scheduler is nearly all the cost."""
    cases = [each.values for fix in CASES for each in cases_of(fix)]
    return run_cases(release, [case for own, case in cases if own == release])


def run_cases(release, cases, *arguments, model="tiny-llama", **environ):
    """Each case's outcome, under "on" and "off": True, False, or the error that it died of."""
    with tempfile.TemporaryDirectory() as folder:
        gpu = SimulatedGpu(release, Path(folder), SGLFIX_ENABLE="1", TMPDIR=folder)
        gpu.environ |= {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"} | environ
        # The release that SGLang pins.
        gpu.environ["PYTHONPATH"] += f"{os.pathsep}{source_of('0.1.2', 'checkpoint-engine')}"
        own = ["--device=cpu", "--enable-return-hidden-states"]
        if release.startswith("0.4."):
            gpu.environ["PYTHONPATH"] = (
                f"{ROOT / 'tests/computing'}{os.pathsep}{gpu.environ['PYTHONPATH']}"
            )
            own = ["--device=cuda", "--disable-cuda-graph"]
        program = ROOT / "tests/programs/stepped_scheduler.py"
        line = [",".join(cases), f"--model-path={chat_model(model)}", *_ARGUMENTS, *own, *arguments]
        result = run(gpu.python, program, *line, **gpu.environ)
    print(result.stderr)  # pytest shows it for the first test that fails.
    return last_json(result)
