"""The matrix and its decisions, on the source of every published release."""

import ast
import shutil

import black
import pytest
from forks import add_a_line, decisions, edit
from support import CATALOG, RECORDS, SAMPLE, copy_of_targets, expected_state, one_quick, replace_in

from sglfix.matrix.decide import Evidence, decide
from sglfix.matrix.install import Install
from sglfix.matrix.locate import find_install
from tools.lock import read_lock
from tools.records import Records
from tools.releases import RELEASES, source_of, sources_of
from tools.review import Review

pytestmark = pytest.mark.wheels
RECORDER = "sglang/srt/eplb/expert_distribution.py"
RUNNER = "sglang/srt/model_executor/cuda_graph_runner.py"


@pytest.mark.parametrize("release", RELEASES)
def test_each_release_gets_what_it_needs(release):
    for name, decision in decisions(source_of(release)).items():
        defects = RECORDS[name].defects.items()
        mended = [key for key, each in defects if each.among([release]) and not each.not_covered]
        assert (decision.state, decision.defects) == (expected_state(name, release), mended)


@pytest.mark.parametrize("release", one_quick(["0.4.3", *SAMPLE]))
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
            if target not in CATALOG[name]["opaque_hooks"]:
                restore = edit(site, location, change)
                yield location.split(":")[1], decide(CATALOG[name], find_install(site), forced=True)
                restore()


@pytest.mark.parametrize("release", one_quick(SAMPLE))
def test_a_changed_target_can_be_forced_but_never_as_verified(release, tmp_path):
    changed = list(each_target_changed(release, tmp_path, add_a_line))
    assert changed
    for qualname, decision in changed:
        assert (decision.state, decision.evidence, decision.gaps) == ("unverified", {}, [])
        assert qualname in decision.reason


@pytest.mark.parametrize("release", one_quick(SAMPLE))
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

    scale = decisions(source_of("0.5.12.post1"))["capture-state"].evidence["moe-scale"]
    assert scale == Evidence("ranks", "0.5.12")
    assert evidence("0.5.12.post1") == Evidence("gpu", "0.5.12")
    assert evidence("0.5.16") == Evidence("cpu", "0.5.16")
    assert evidence("0.5.6") == Evidence("source")


def test_a_review_shows_the_change_that_nobody_has_seen(tmp_path):
    site = copy_of_targets(RELEASES[-1], tmp_path)
    defect = CATALOG["capture-state"]["defects"]["expert-recorder"]
    edit(site, find_install(site).find(defect).location, add_a_line)
    records = Records()
    for name in RECORDS.keys() - {"capture-state"}:
        del records[name]
    review = Review(records, sources_of(RELEASES) | {RELEASES[-1]: site})
    diff = list(review.changes("capture-state", read_lock(RECORDS)))
    fingerprint = find_install(site).find(defect).fingerprint
    heads = [line for line in diff if line.startswith("+++")]
    assert heads == [f"+++ capture-state/expert-recorder in {RELEASES[-1]}: {fingerprint}"]
    assert "+    assert True" in diff


def test_a_target_in_a_packages_own_file_is_found(tmp_path):
    (tmp_path / "sglang/part").mkdir(parents=True)
    (tmp_path / "sglang/part/__init__.py").write_text("def function(marked): pass")
    found = Install(tmp_path / "sglang", {}).find({"at": ["sglang.part:function"], "needs": ["x"]})
    assert (found.location, found.lacks) == ("sglang.part:function", ["x"])
