import json
import sys

import pytest
from support import copy_of_targets, replace_in, run, run_code, sglfix

from sglfix.matrix.catalog import load_catalog
from tools.releases import source_of


def states(result):
    return {name: fix["state"] for name, fix in json.loads(result.stdout)["fixes"].items()}


def test_doctor_prints_a_table():
    lines = sglfix("doctor", "--site", source_of("1.0.1")).stdout.splitlines()
    assert lines[0].startswith("SGLang 1.0.1 in ")
    rows = dict(line.split()[:2] for line in lines[3 : 3 + len(load_catalog())])
    assert list(rows) == list(load_catalog())
    assert (rows["capture-state"], rows["graph-eviction"]) == ("apply", "not-needed")


def test_doctor_finds_the_local_install_and_imports_none_of_it():
    code = """
        import sys
        from sglfix.cli import main
        main(["doctor", "--json", "--", "--tp", "8", "--json"])
        assert not {"sglang", "torch"} & set(sys.modules)
    """
    result = run_code(sys.executable, code, PYTHONPATH=str(source_of("0.4.3")))
    assert states(result)["capture-state"] == "not-needed"


@pytest.mark.parametrize(
    ("environ", "off"),
    [
        ({"SGLFIX_CAPTURE_STATE": "No"}, ["capture-state"]),
        ({"SGLFIX_ENABLE": "0", "SGLFIX_CAPTURE_STATE": "on"}, load_catalog()),
    ],
)
def test_doctor_follows_the_toggles(environ, off):
    result = sglfix("doctor", "--json", "--site", source_of("0.5.12"), **environ)
    assert states(result) == {fix: "off" if fix in off else "apply" for fix in load_catalog()}


def test_doctor_names_a_mistake_once():
    result = sglfix("doctor", "--site", source_of("0.5.12"), SGLFIX_CAPTURESTATE="0")
    assert result.stderr.count("Did you mean SGLFIX_CAPTURE_STATE?") == 1


def test_doctor_fails_where_strict_mode_would_refuse(tmp_path):
    runner = copy_of_targets("0.4.6", tmp_path) / "sglang/srt/model_executor/cuda_graph_runner.py"
    replace_in(runner, "recapture_if_needed", "renamed")
    assert sglfix("doctor", "--site", tmp_path).returncode == 0
    assert sglfix("doctor", "--site", tmp_path, check=False, SGLFIX_STRICT="1").returncode == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "SGLang is not installed"),
        (["--site", "/"], "name the folder that holds sglang/"),
        (["--site", "/no\x1b[2Jwhere"], "not a folder"),
    ],
)
def test_doctor_without_sglang_says_so_and_fails(arguments, message):
    result = sglfix("doctor", *arguments, check=False)
    assert result.returncode == 1
    assert message in result.stderr
    assert "\x1b" not in result.stderr


def test_launch_server_without_sglang_says_so_and_fails():
    result = run(sys.executable, "-m", "sglfix.launch_server", check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("[sglfix] SGLang is not installed")


@pytest.mark.parametrize("pid", [2**22 + 1, -5, 10**30])
def test_status_of_no_process(pid):
    result = sglfix("status", pid, check=False)
    assert (result.returncode, result.stderr) == (1, f"[sglfix] there is no process {pid}\n")


def test_status_of_a_process_without_sglang():
    result = run("sh", "-c", '"$0" -m sglfix status $$', sys.executable, check=False)
    assert result.returncode == 1
    assert "has not seen SGLang imported" in result.stderr
