"""On a fork, each fix works or stands down."""

import ast
import json
from functools import partial

import pytest
from forks import MUTATIONS, add_a_line, decisions, edit, rename_the_parameters, whole_copy
from support import CATALOG, LIGHTEST, RECORDS, SAMPLE, copy_of_targets, one_quick, run, slow

from sglfix.matrix.decide import decide
from sglfix.matrix.definitions import find_definition
from sglfix.matrix.locate import find_install
from sglfix.settings import toggle_variable
from tools import ROOT
from tools.environments import NEWEST, python_for
from tools.releases import source_of

pytestmark = pytest.mark.wheels
FIXED_UPSTREAM = [
    (fix, name)
    for fix, entry in CATALOG.items()
    for name, defect in entry["defects"].items()
    if "fixed_in" in defect and "library" not in defect
]


def test_the_sample_has_every_target():
    seen = {
        (fix, target)
        for release in SAMPLE
        for fix, decision in decisions(source_of(release)).items()
        for target in decision.targets
    }
    assert seen >= {
        (fix, name)
        for fix, record in RECORDS.items()
        for name, target in record.targets.items()
        if not getattr(target, "not_covered", "")
    }


@pytest.mark.parametrize("release", one_quick(SAMPLE))
def test_a_changed_target_stands_down_all_that_is_not_safe_and_no_more(release, tmp_path):
    site = copy_of_targets(release, tmp_path)
    for fix, before in decisions(site).items():
        record = RECORDS[fix]
        for location in {before.targets[name] for name in before.targets.keys() & record.targets}:
            restore = edit(site, location, add_a_line)
            after = decide(CATALOG[fix], find_install(site))
            restore()
            changed = {name for name, each in before.targets.items() if each == location}
            unsafe = {name for name in changed if not record.targets[name].safe_on_forks}
            kept = [n for n in before.defects if not unsafe & {n, *record.defects[n].uses}]
            assert after.defects == kept, location
            assert after.state == ("unverified" if kept else "unsupported"), location
            assert set(before.defects) - set(kept) <= after.left_out.keys(), location


@pytest.mark.parametrize(("fix", "name"), FIXED_UPSTREAM)
def test_upstreams_fix_with_a_harmless_edit_gets_no_unsafe_remedy(fix, name, tmp_path):
    defect = CATALOG[fix]["defects"][name]
    newer = find_install(source_of(defect["fixed_in"]))
    site = copy_of_targets(defect["releases"][-1], tmp_path)
    upstreams = None
    if found := newer.find(defect):  # Otherwise its whole module has gone.
        module, qualname = found.location.split(":")
        upstreams = find_definition(newer.source(module), qualname)

    def lay_over(function):
        if upstreams:
            function.args, function.body = upstreams.args, upstreams.body
        add_a_line(function)

    edit(site, find_install(site).find(defect).location, lay_over)
    decision = decide(CATALOG[fix], find_install(site))
    assert name not in decision.defects or "safe_on_forks" in defect
    assert decision.state != "apply" or name not in decision.defects


def test_an_edit_of_harmless_code_brings_no_remedy(tmp_path):
    site = copy_of_targets("0.4.5", tmp_path)
    edit(site, *RECORDS["capture-state"].defects["moe-scale"].at, add_a_line)
    assert decisions(site)["capture-state"].targets == {}


def fork_of(release, mutation, folder):
    """Every function of SGLang's that a fix touches is changed, as in a nightly image."""
    site = whole_copy(release, folder / mutation.__name__)
    everywhere = {each for fix in decisions(site).values() for each in fix.targets.values()}
    for location in (each for each in everywhere if each.startswith("sglang.")):
        edit(site, location, partial(_unless_an_op, mutation))
    return site


def _unless_an_op(mutation, function):
    """torch reads an operator's parameters, and takes only those with a type that it knows."""
    is_op = any("register_custom_op" in ast.unparse(each) for each in function.decorator_list)
    is_op |= function.name.startswith("flashinfer_")
    # Its own module calls it by keyword as it loads, so this fork would not run even on stock.
    breaks_import = (mutation, function.name) == (rename_the_parameters, "import_model_classes")
    (add_a_line if is_op or breaks_import else mutation)(function)


@pytest.mark.sglang
@pytest.mark.parametrize("toggle", ["auto", "on"])
@pytest.mark.parametrize("release", ["0.5.12", slow(LIGHTEST), slow(NEWEST)])
def test_a_forks_own_calls_reach_its_code(release, toggle, tmp_path):
    forks = [fork_of(release, mutation, tmp_path) for mutation in MUTATIONS]
    toggles = {toggle_variable(fix): toggle for fix in CATALOG}
    result = run(
        python_for(release),
        ROOT / "tests/programs/call_forks.py",
        *forks,
        PYTHONPATH=str(ROOT),
        SGLANG_IS_FLASHINFER_AVAILABLE="false",
        **toggles,
    )
    reports = dict(zip(MUTATIONS, map(json.loads, result.stdout.splitlines()), strict=True))
    stock = decisions(source_of(release))
    for mutation, report in reports.items():
        assert "error" not in report, mutation
        outcomes = {key: each for key, each in report["calls"].items() if each != "not a fork's"}
        assert outcomes == dict.fromkeys(outcomes, "reached") != {}, mutation
        for fix, status in report["fixes"].items():
            targets = RECORDS[fix].targets
            is_safe = all(targets[n].safe_on_forks for n in stock[fix].targets.keys() & targets)
            if stock[fix].defects and is_safe and "rename" not in mutation.__name__:
                assert status["binding"] == "bound", (mutation, fix, status)
