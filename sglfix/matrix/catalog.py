"""The packaged compatibility matrix, which `make matrix` generates from `patches/`."""

import json
from functools import cache
from pathlib import Path
from typing import TypedDict

MATRIX_FILE = Path(__file__).with_name("matrix.json")
READINGS_FILE = Path(__file__).with_name("readings.json")

Readings = dict[str, tuple[int, str, list[str]]]
"""By a hash of a target and its files: which location has it, its shape, and the names it lacks."""


class Library(TypedDict):
    """The file of another package in which a fault lies."""

    file: str
    sha256: str
    pin: str
    """The requirement that installs it, for a site that holds SGLang alone."""


class Target(TypedDict, total=False):
    """One function of SGLang. docs/development.md explains each key."""

    at: list[str]
    marker: str
    feature: str
    needs: list[str]
    # A defect: the function whose shape tells whether a release has the fault.
    affected: list[str]
    fixed: list[str]
    harmless: list[str]
    library: Library
    uses: list[str]
    gpu: list[str]
    cpu: list[str]
    fixed_in: str
    """Generated: the release that follows the last one with the fault."""
    # A hook: a function that the remedy wraps or relies on.
    reviewed: list[str]


class Variant(TypedDict):
    """Releases in which all the targets of a fix have the same shapes."""

    releases: list[str]
    shapes: dict[str, str]


class Fix(TypedDict):
    defects: dict[str, Target]
    hooks: dict[str, Target]
    opaque_hooks: dict[str, str]
    min_torch: list[int]
    variants: list[Variant]


@cache
def load_catalog() -> dict[str, Fix]:
    catalog: dict[str, Fix] = json.loads(MATRIX_FILE.read_bytes())
    return catalog


def load_readings() -> Readings:
    """What parsing finds in each published release. Parsing would add over 1% to a start."""
    readings: Readings = json.loads(READINGS_FILE.read_bytes())
    return readings
