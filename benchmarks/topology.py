"""How long `sglfix topology` takes on generated sysfs trees, in milliseconds. Needs no GPU."""

import sys
from pathlib import Path

from benchmarks.machine import training_node
from benchmarks.timing import median_ms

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
    sglfix = sys.executable, "-m", "sglfix"
    return {name: median_ms(*sglfix, *arguments) for name, arguments in commands.items()}
