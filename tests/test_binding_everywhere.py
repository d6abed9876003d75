"""Every fix really binds, on every release of the matrix."""

import pytest

from tools.bind_all import bind_all, matrix_releases, problems

pytestmark = pytest.mark.sglang


def test_every_fix_binds_or_is_not_needed_on_every_release():
    reports = bind_all(matrix_releases())
    assert {release: found for release in reports if (found := problems(reports[release]))} == {}
    assert [report["sglang"]["version"] for report in reports.values()] == list(reports)
    fixes = [item for report in reports.values() for item in report["fixes"].items()]
    assert {name for name, fix in fixes if fix["binding"] == "bound"} == dict(fixes).keys()
