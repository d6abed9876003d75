"""Runs one benchmark and prints its JSON."""

import argparse
import importlib
import importlib.metadata
import json
import tempfile
from pathlib import Path

from benchmarks.gpu import gpu_name

CPU_SCENARIOS = (
    "bad-requests",
    "doctor",
    "explain",
    "overhead",
    "progress",
    "request-checks",
    "soak",
    "throughput",
    "start-up",
    "topology",
)
GPU_SCENARIOS = (
    "capture-state",
    "checkpoint",
    "deepgemm-guard",
    "deepgemm-warmup",
    "fusion-probe",
    "indexer-repair",
    "hidden-states",
    "load",
    "other-starts",
    "ranks",
    "serving",
    "steady-state",
    "weight-updates",
    "whole-start",
)


def run(scenario: str, folder: Path) -> dict[str, object]:
    """Leaves the result in the folder too, beside the servers' logs."""
    measure = importlib.import_module(f"benchmarks.{scenario.replace('-', '_')}").measure
    result: dict[str, object] = measure(folder)
    if scenario in GPU_SCENARIOS:
        versions = {name: importlib.metadata.version(name) for name in ("sglang", "torch")}
        result |= {"gpu": gpu_name(), **versions}
    (folder / f"{scenario}.json").write_text(json.dumps(result))
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("scenario", choices=[*GPU_SCENARIOS, *CPU_SCENARIOS])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep logs and models here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        print(json.dumps(run(arguments.scenario, folder), indent=1))
