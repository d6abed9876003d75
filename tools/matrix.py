"""Regenerates the packaged matrix and docs/compatibility.md from SGLang's wheels and patches/."""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import tomli

from sglfix.matrix.catalog import MATRIX_FILE, READINGS_FILE, Fix, Readings, Target, Variant
from sglfix.matrix.decide import Survey
from sglfix.matrix.install import Install
from tools import ROOT
from tools.compatibility_page import first_fixed, render, span
from tools.releases import published_releases, sources_of

PAGE_FILE = ROOT / "docs" / "compatibility.md"


def load_records(folder: Path = ROOT / "patches") -> dict[str, dict[str, Any]]:
    return {path.stem: tomli.loads(path.read_text()) for path in sorted(folder.glob("*.toml"))}


def generate(
    records: dict[str, dict[str, Any]], sources: dict[str, Path]
) -> tuple[dict[Path, str], list[str]]:
    """The generated files' text, and every problem that a reviewer must settle first."""
    catalog = {name: _without_variants(record) for name, record in records.items()}
    surveys: dict[str, dict[str, Survey]] = {name: {} for name in catalog}
    readings: Readings = {}
    for release, folder in sources.items():
        install = Install(folder / "sglang", readings)
        for name, fix in catalog.items():
            surveys[name][release] = Survey(fix, install)
    problems = []
    for name, fix in catalog.items():
        fix["variants"] = _variants(surveys[name])
        for defect, target in fix["defects"].items():
            if fixed_in := first_fixed(defect, surveys[name]):
                target["fixed_in"] = fixed_in
        problems += [f"patches/{name}.toml: {each}" for each in _problems(surveys[name])]
    files = {
        MATRIX_FILE: json.dumps(catalog, indent=1) + "\n",
        READINGS_FILE: json.dumps(readings).replace("]], ", "]],\n") + "\n",
        PAGE_FILE: render(records, surveys),
    }
    return files, problems


def _without_variants(record: dict[str, Any]) -> Fix:
    def targets(table: str) -> dict[str, Any]:
        return {
            name: {key: value for key, value in target.items() if key in Target.__annotations__}
            for name, target in record.get(table, {}).items()
        }

    return Fix(
        defects=targets("defects"),
        hooks=targets("hooks"),
        opaque_hooks=record.get("opaque_hooks", {}),
        min_torch=record.get("min_torch", []),
        variants=[],
    )


def _variants(surveys: dict[str, Survey]) -> list[Variant]:
    variants: dict[str, Variant] = {}
    for release, survey in surveys.items():
        empty = Variant(releases=[], shapes=survey.shapes)
        variants.setdefault(json.dumps(survey.shapes), empty)["releases"].append(release)
    return list(variants.values())


def _problems(surveys: dict[str, Survey]) -> list[str]:
    releases_with: dict[str, dict[str, None]] = defaultdict(dict)
    for release, survey in surveys.items():
        for defect in filter(survey.may_have, survey.fix["defects"]):
            for name in survey.unreviewed(defect):
                location, shape, _ = survey.found[name]
                problem = f'{name} has the unreviewed shape "{shape}" at {location}'
                releases_with[problem][release] = None
            if obstacle := survey.obstacle(defect):
                releases_with[f"{defect} cannot be fixed: {obstacle}"][release] = None
    return [f"{problem}, in {span(list(releases))}" for problem, releases in releases_with.items()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if out of date")
    check_only = parser.parse_args().check
    files, problems = generate(load_records(), sources_of(published_releases()))
    for path, text in files.items():
        if check_only and path.read_text() != text:
            problems.append(f"{path.relative_to(ROOT)} is out of date: run `make matrix`")
        elif not check_only and not problems:
            path.write_text(text)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    raise SystemExit(main())
