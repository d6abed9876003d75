"""The matrix and its decisions, on the source of every published release."""

import ast
import shutil
import sys

import black
import pytest
from packaging.specifiers import SpecifierSet
from support import copy_of_targets, replace_in, run

from sglfix.matrix.catalog import load_catalog
from sglfix.matrix.decide import Evidence, decide, decide_all
from sglfix.matrix.install import find_install
from sglfix.settings import read_settings
from tools import ROOT
from tools.matrix import generate, load_records
from tools.releases import source_of

CATALOG = load_catalog()
RELEASES = [r for variant in CATALOG["capture-state"]["variants"] for r in variant["releases"]]
SAMPLE = ["0.4.3", "0.4.6.post4", "0.4.7", "0.5.12", "0.5.16", "1.0.1"]
RECORDER = "sglang/srt/eplb/expert_distribution.py"
RUNNER = "sglang/srt/model_executor/cuda_graph_runner.py"
AFFECTED = {
    "deepseek-attention": ">=0.4.6.post3,<=0.4.6.post4",
    "expert-recorder": ">=0.4.6.post5",
    "ernie-moe": ">=0.5.9,<0.5.20",
    "moe-scale": ">=0.4.7",
    "indexer-over-read": ">=0.5.12,<=0.5.12.post1",
    "unchecked-deepgemm": ">=0.5.4",
    "serial-sweep": ">=0.5.4",
    "fusion-workspace": ">=0.5.10,<1.0.1",
    "skipped-all-reduce": ">=0.4.9,<=0.5.20",
    "hidden-states": ">=0.4.3.post3,<=0.4.7",
    "weight-updates": ">=0.5.4.post3,<1.0.1",
    "load-barrier": ">=0.4.3.post4",
    "nic-lookup": ">=0.4.5.post2",
    "nic-map-validator": ">=0.5.9,<0.5.13",
    "nic-fixture": ">=0.5.3.post1",
    "late-death-signal": ">=0.4.3",
    "memory-advice": ">=0.4.3",
}


def decisions(site, **environ):
    return decide_all(find_install(site), read_settings(environ, CATALOG))


def test_generated_files_are_current_and_cover_every_release():
    assert run(sys.executable, "-m", "tools.matrix", "--check", cwd=ROOT).stderr == ""


@pytest.mark.parametrize("release", sorted(RELEASES))
def test_each_release_gets_what_it_needs(release):
    for name, decision in decisions(source_of(release)).items():
        defects = [d for d in CATALOG[name]["defects"] if release in SpecifierSet(AFFECTED[d])]
        assert (decision.state, decision.defects) == ("apply" if defects else "not-needed", defects)


@pytest.mark.parametrize("release", SAMPLE)
def test_relabelled_and_reformatted_code_gets_the_same_answer(release, tmp_path):
    site = copy_of_targets(release, tmp_path)
    (site / "sglang-0.0.0.dev1.dist-info").mkdir()
    (site / "sglang-0.0.0.dev1.dist-info/METADATA").write_text("Name: sglang\nVersion: 0.0.0.dev1")
    for path in site.rglob("*.py"):
        text = ast.unparse(ast.parse(path.read_bytes()))
        if len(text) < 50_000:
            text = black.format_str(text, mode=black.Mode(line_length=60))
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert find_install(site).version("sglang") == "0.0.0.dev1"
    assert decisions(site) == decisions(source_of(release))


def each_target_changed(release, site, change):
    """Yields each fix's decision with one function that it binds changed, for each in turn."""
    for name, before in decisions(copy_of_targets(release, site)).items():
        for target, location in before.targets.items():
            module, qualname = location.split(":")
            if target in CATALOG[name]["opaque_hooks"]:
                continue
            path = site / f"{module.replace('.', '/')}.py"
            source = path.read_text()
            node = tree = ast.parse(source)
            for part in qualname.split("."):
                node = next(child for child in node.body if getattr(child, "name", "") == part)
            change(node)
            path.write_text(ast.unparse(tree))
            yield qualname, decide(CATALOG[name], find_install(site), forced=True)
            path.write_text(source)


@pytest.mark.parametrize("release", SAMPLE[1:])
def test_a_changed_target_is_applied_but_never_as_verified(release, tmp_path):
    def add_a_line(function):
        function.body.insert(0, ast.parse("print()").body[0])

    changed = list(each_target_changed(release, tmp_path, add_a_line))
    assert changed
    for qualname, decision in changed:
        assert (decision.state, decision.evidence, decision.gaps) == ("unverified", {}, [])
        assert qualname in decision.reason


@pytest.mark.parametrize("release", SAMPLE[1:])
def test_a_renamed_target_is_a_gap_even_when_forced(release, tmp_path):
    def rename(function):
        function.name += "_v2"

    changed = list(each_target_changed(release, tmp_path, rename))
    assert changed
    for qualname, decision in changed:
        assert decision.state in ("unverified", "unsupported"), qualname
        assert decision.gaps, qualname


def test_a_check_hidden_behind_a_helper_is_not_taken_for_a_fix(tmp_path):
    site = copy_of_targets("0.5.12", tmp_path)
    replace_in(site / RECORDER, "torch.get_device_module().is_current_stream_capturing", "helper")
    decision = decisions(site)["capture-state"]
    assert decision.state == "unverified"
    assert "expert-recorder" not in decision.defects
    assert "expert-recorder" in decision.gaps[0]


def test_a_failed_structural_check_stands_the_fix_down(tmp_path):
    site = copy_of_targets("0.4.6.post5", tmp_path)
    replace_in(site / RUNNER, "output_buffers", "outputs")
    decision = decisions(site)["graph-eviction"]
    assert (decision.state, decision.targets) == ("unsupported", {})
    assert "output_buffers" in decision.reason


def test_a_target_that_does_not_parse_stands_the_fix_down(tmp_path):
    site = copy_of_targets("0.4.6.post5", tmp_path)
    replace_in(site / RUNNER, "def recapture_if_needed(", "def recapture_if_needed((")
    assert "cannot be read" in decisions(site)["graph-eviction"].reason


@pytest.mark.parametrize(
    ("fix", "module"),
    [("capture-state", RECORDER), ("deepgemm-warmup", "sglang/srt/layers/deep_gemm_wrapper")],
)
def test_a_module_that_moved_is_not_taken_for_an_absent_feature(fix, module, tmp_path):
    path = copy_of_targets("1.0.1", tmp_path) / module
    path.rename(path.with_name("elsewhere"))
    assert "moved or gone" in decisions(tmp_path)[fix].gaps[0]


def test_an_empty_package_is_unsupported(tmp_path):
    shutil.rmtree(copy_of_targets("0.5.12", tmp_path) / "sglang/srt")
    shutil.rmtree(tmp_path / "sglang/test")
    assert {each.state for each in decisions(tmp_path).values()} == {"unsupported"}


@pytest.mark.parametrize(("torch", "state"), [("2.5.1+cu124", "unsupported"), ("2.10.0", "apply")])
def test_the_guard_needs_torch_2_6(torch, state, tmp_path):
    (copy_of_targets("0.4.6.post4", tmp_path) / "torch-0.dist-info").mkdir()
    (tmp_path / "torch-0.dist-info/METADATA").write_text(f"Name: torch\nVersion: {torch}\n")
    assert decisions(tmp_path)["capture-state"].state == state


@pytest.mark.parametrize(("release", "state"), [("1.0.1", "apply"), ("0.4.3", "unsupported")])
def test_on_overrides_the_matrix_but_not_a_missing_target(release, state):
    assert (
        decisions(source_of(release), SGLFIX_GRAPH_EVICTION="on")["graph-eviction"].state == state
    )


def test_evidence_names_where_it_ran():
    def evidence(release):
        return decisions(source_of(release))["graph-eviction"].evidence["weight-updates"]

    assert evidence("0.5.12.post1") == Evidence("gpu", "0.5.12")
    assert evidence("0.5.16") == Evidence("cpu", "0.5.16")
    assert evidence("0.5.6") == Evidence("source")


def test_the_generator_names_a_shape_that_nobody_reviewed(tmp_path):
    site = copy_of_targets("0.5.12", tmp_path)
    replace_in(site / RECORDER, "if self._disable_all:", "if self._disable_all or False:")
    _, (problem,) = generate(load_records(), {"0.5.12": source_of("0.5.12"), "9.9": site})
    shape = find_install(site).find(CATALOG["capture-state"]["defects"]["expert-recorder"]).shape
    for part in ("capture-state.toml", "expert-recorder", shape, "_on_hook", "in 9.9"):
        assert part in problem
