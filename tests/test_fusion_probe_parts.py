"""The parts of fusion-probe that need neither SGLang nor torch."""

import os
import signal
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import run_code

from sglfix.fixes.fusion_probe import needs
from sglfix.fixes.fusion_probe.deadline import TIMEOUT, seconds_allowed
from sglfix.fixes.fusion_probe.probe import Finding, failures
from sglfix.fixes.fusion_probe.vote import summary
from sglfix.settings import read_settings

REQUEST = {"backend": "trtllm", "world_size": 8, "max_token_num": 2048, "hidden_dim": 7168}
findings = st.builds(
    Finding,
    failure=st.sampled_from([None, None, None, "broken"]),
    fabric=st.booleans(),
    host=st.sampled_from("ab"),
)


@given(st.lists(findings, min_size=2, max_size=8))
def test_a_group_passes_only_if_all_its_ranks_can_reach_each_other(group):
    kinds, hosts = {each.fabric for each in group}, {each.host for each in group}
    connected = kinds == {True} or (kinds == {False} and len(hosts) == 1)
    assert any(failures(group)) != (connected and not any(each.failure for each in group))


def test_ranks_that_do_not_choose_their_handles_alone_may_span_hosts():
    assert failures([Finding(host="a"), Finding(host="b")]) == [None, None]


@given(st.dictionaries(st.integers(0, 71), st.sampled_from([None, "no memory", "no multicast"])))
def test_the_summary_gives_each_cause_once_with_its_ranks(causes):
    parts = [part.split(": ") for part in summary(causes).split("; ") if part]
    named = {int(n): cause for ranks, cause in parts for n in ranks.split(" ", 1)[1].split(", ")}
    assert named == {rank: cause for rank, cause in causes.items() if cause}
    assert len(parts) == len(set(named.values()))


@pytest.mark.parametrize("backend", ["trtllm", "mnnvl", "new"])
def test_a_flashinfer_that_is_not_recognised_is_not_probed(backend):
    assert needs.of_flashinfer(SimpleNamespace(), REQUEST | {"backend": backend}) is None


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")) | st.integers().map(str))
def test_any_timeout_gives_a_usable_deadline(text):
    said = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(TIMEOUT, text)
        seconds = seconds_allowed(said.append)
    assert 0 < seconds <= 86400
    assert not said or seconds == 600


@pytest.mark.parametrize(
    ("text", "seconds", "complaints"),
    [("", 600, 0), ("90", 90, 0), (' "90"\r', 90, 0), ("0", 600, 1), ("5m", 600, 1)],
)
def test_the_timeout_is_whole_seconds(text, seconds, complaints, monkeypatch):
    said = []
    monkeypatch.setenv(TIMEOUT, text)
    assert (seconds_allowed(said.append), len(said)) == (seconds, complaints)
    assert read_settings({TIMEOUT: os.environ[TIMEOUT]}, []).mistakes == []


def within_a_second(block, after=""):
    code = f"""
        import ctypes, os, time
        from sglfix.fixes.fusion_probe.deadline import deadline
        with deadline(1) as set_message:
            set_message("first")
            set_message("second")
            {block}
        {after}
    """
    return run_code(sys.executable, code, check=False)


def test_the_deadline_ends_a_process_that_holds_the_gil():
    result = within_a_second("ctypes.PyDLL(None).sleep(60)")
    assert (result.returncode, result.stderr) == (-signal.SIGKILL, "[sglfix] second\n")


def test_the_deadline_ends_with_its_block():
    result = within_a_second("pass", "time.sleep(1.5)")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_timer_goes_quietly_when_its_process_dies():
    result = within_a_second("os._exit(3)")
    assert (result.returncode, result.stderr) == (3, "")
