"""Park a running server's GPU state in host memory, which frees its GPU."""

import argparse

from sglfix.cli import parking
from sglfix.parking.api import DRAIN_S, checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parking.add_arguments(parser)
    parser.add_argument(
        "--drain",
        type=float,
        default=DRAIN_S,
        metavar="SECONDS",
        help="how long running requests get to finish first (default: %(default)g)",
    )


def run(arguments: argparse.Namespace) -> int:
    return parking.run(checkpoint, arguments, drain=arguments.drain)
