"""Check an SGLang install and a server's arguments, without importing SGLang."""

import argparse
import dataclasses
import gc
import json
import os
import sys
from pathlib import Path

from sglfix import __version__
from sglfix.cli.paths import user_path
from sglfix.cli.table import print_table
from sglfix.matrix.catalog import load_catalog
from sglfix.matrix.decide import Decision, decide_all
from sglfix.matrix.install import NoSGLangError, find_install
from sglfix.preflight import caches, compiler, dependencies, hardware, transfers, variables
from sglfix.preflight.command import read_command
from sglfix.preflight.exercise import exercise
from sglfix.preflight.finding import Finding
from sglfix.preflight.launch import Launch
from sglfix.preflight.packages import Packages
from sglfix.runtime.messages import printable, say
from sglfix.settings import read_settings

_CHECKS = (variables, hardware, dependencies, compiler, caches, transfers)
_ANSWERS = {True: "yes", False: "no", None: "maybe"}
_WOULD_FAIL = 3  # argparse has 2.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--site",
        type=user_path,
        metavar="DIR",
        help="a folder that holds sglang/ (default: this Python's)",
    )
    parser.add_argument(
        "server_args",
        nargs="*",
        metavar="-- SERVER ARGS",
        help="the server's arguments, or its whole command",
    )
    parser.epilog = (
        "Exits with 1 if there is no SGLang or strict mode would refuse to start, "
        f"and with {_WOULD_FAIL} if a check finds an error."
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        install = find_install(arguments.site)
    except NoSGLangError as error:
        say(str(error))
        if arguments.json:
            print(json.dumps({"error": str(error), "fixes": {}, "findings": []}))
        return 1
    gc.set_threshold(200_000)  # Large syntax trees follow, and they hold no garbage.
    command = read_command(arguments.server_args)
    os.environ.update(command.environ)  # The fixes' own checks and the driver read it there.
    settings = read_settings(os.environ, load_catalog())
    decisions = decide_all(install, settings)
    folders = [*map(Path, [] if arguments.site else sys.path), install.package.parent]
    launch = Launch(install, decisions, Packages(folders), command)
    findings = launch.faults + [each for module in _CHECKS for each in module.check(launch)]
    findings = sorted(dict.fromkeys(findings), key=lambda each: each.severity != "error")
    if arguments.json:
        _print_json(launch, findings, settings.mistakes)
    else:
        _print_fixes(launch)
        _print_findings(findings)
    if settings.strict and (settings.mistakes or any(each.gaps for each in decisions.values())):
        say("SGLFIX_STRICT is on, so the server would refuse to start")
        return 1
    return _WOULD_FAIL if any(each.severity == "error" for each in findings) else 0


def _print_json(launch: Launch, findings: list[Finding], mistakes: list[str]) -> None:
    report = {
        "sglfix": __version__,
        "sglang": {"version": launch.release, "path": str(launch.install.package)},
        "mistakes": mistakes,
        "fixes": {
            name: dataclasses.asdict(each)
            | exercise(launch, name)._asdict()
            | {"fixed_upstream_in": _fixed_upstream_in(name)}
            for name, each in launch.decisions.items()
        },
        "findings": [each._asdict() for each in findings],
    }
    print(json.dumps(report, indent=2))


def _print_fixes(launch: Launch) -> None:
    title = f"SGLang {launch.release or '(unlabelled)'} in {launch.install.package}"
    print(printable(title), end="\n\n")
    rows = [("FIX", "STATE", "EXERCISED", "EVIDENCE", "REASON")]
    for name, each in launch.decisions.items():
        answer = _ANSWERS[exercise(launch, name).exercised]
        rows.append((name, each.state, answer, _evidence(each), _reason(name, each)))
    print_table(rows if launch.is_given else [row[:2] + row[3:] for row in rows])


def _print_findings(findings: list[Finding]) -> None:
    for each in findings:
        print(f"\n{each.severity}: {each.check}")
        print(f"  {printable(each.cause)}\n  Remedy: {printable(each.remedy)}")


def _fixed_upstream_in(fix: str) -> dict[str, str | None]:
    return {name: each.get("fixed_in") for name, each in load_catalog()[fix]["defects"].items()}


def _reason(fix: str, decision: Decision) -> str:
    releases = _fixed_upstream_in(fix)
    fixed = [name for name in decision.defects if releases[name]]
    notes = [f"{name} is fixed upstream in {releases[name]}" for name in fixed]
    return "; ".join([decision.reason, *notes])


def _evidence(decision: Decision) -> str:
    """The grades, in the order that the reason names the defects."""
    grades = [
        f"{each.grade} on {each.release}" if each.release else each.grade
        for each in decision.evidence.values()
    ]
    return ", ".join(grades) or "-"
