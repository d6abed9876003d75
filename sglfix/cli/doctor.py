"""Show what sglfix would do on an SGLang install, without importing it."""

import argparse
import dataclasses
import json
import os
from pathlib import Path

from sglfix import __version__
from sglfix.cli.table import print_table
from sglfix.matrix.catalog import load_catalog
from sglfix.matrix.decide import Decision, decide_all
from sglfix.matrix.install import NoSGLangError, find_install
from sglfix.runtime.messages import printable, say
from sglfix.settings import read_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--site",
        type=Path,
        metavar="DIR",
        help="a folder that holds sglang/ (default: this Python's)",
    )
    parser.add_argument(
        "server_args",
        nargs="*",
        metavar="-- SERVER ARGS",
        help="the server's arguments; today's fixes bind whatever these are",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        install = find_install(arguments.site and arguments.site.expanduser())
    except NoSGLangError as error:
        say(str(error))
        if arguments.json:
            print(json.dumps({"error": str(error), "fixes": {}}))
        return 1
    settings = read_settings(os.environ, load_catalog())
    decisions = decide_all(install, settings)
    version = install.version("sglang")
    if arguments.json:
        report = {
            "sglfix": __version__,
            "sglang": {"version": version, "path": str(install.package)},
            "mistakes": settings.mistakes,
            "fixes": {name: dataclasses.asdict(each) for name, each in decisions.items()},
        }
        print(json.dumps(report, indent=2))
    else:
        print(printable(f"SGLang {version or '(unlabelled)'} in {install.package}"), end="\n\n")
        rows = [
            (name, each.state, _evidence(each), each.reason) for name, each in decisions.items()
        ]
        print_table([("FIX", "STATE", "EVIDENCE", "REASON"), *rows])
    if settings.strict and (settings.mistakes or any(each.gaps for each in decisions.values())):
        say("SGLFIX_STRICT is on, so the server would refuse to start")
        return 1
    return 0


def _evidence(decision: Decision) -> str:
    """The grades, in the order that the reason names the defects."""
    grades = [
        f"{each.grade} on {each.release}" if each.release else each.grade
        for each in decision.evidence.values()
    ]
    return ", ".join(grades) or "-"
