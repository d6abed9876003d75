"""Have a parked server serve again, also after an interrupted checkpoint or restore."""

import argparse

from sglfix.cli import parking
from sglfix.parking.api import restore


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parking.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    return parking.run(restore, arguments)
