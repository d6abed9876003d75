"""The `sglfix` command."""

import argparse
import sys
from collections.abc import Sequence

from sglfix import __version__
from sglfix.cli import doctor, status


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sglfix", description="Start-up patches for SGLang.")
    parser.add_argument("--version", action="version", version=f"sglfix {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in {"doctor": doctor, "status": status}.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print JSON instead of a table")
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(sys.argv[1:] if argv is None else argv)
    exit_code: int = arguments.run(arguments)
    return exit_code
