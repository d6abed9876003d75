"""How long `sglfix topology` takes on generated sysfs trees, in milliseconds. Needs no GPU."""

import statistics
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

from benchmarks.machine import training_node
from tools.server import clean_environ

_RUNS = 11
_OTHER_DEVICES = 400
"""A two-socket server lists hundreds of PCI functions that are neither GPU nor NIC."""


def measure(folder: Path) -> dict[str, float]:
    commands = {"sglfix --version": ["--version"]}
    for scale in (1, 10):
        machine = training_node(folder / str(scale), scale)
        for n in range(_OTHER_DEVICES * scale):
            bus = f"ffff:{n // 256:02x}"
            machine.add_device(f"pci{bus}/{bus}:{n % 256 // 8:02x}.{n % 8}", 0, "0x088000")
        size = f"{len(machine.gpus)} GPUs, {len(machine.nics)} NICs"
        commands[size] = ["topology", "--sysfs", str(machine.sysfs)]
    return {name: _median_ms(arguments) for name, arguments in commands.items()}


def _median_ms(arguments: list[str]) -> float:
    command = [sys.executable, "-m", "sglfix", *arguments]
    run = partial(subprocess.check_output, command, env=clean_environ())
    return round(statistics.median(timeit.repeat(run, number=1, repeat=_RUNS)) * 1000, 1)
