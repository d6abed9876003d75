"""Writes the /sys, /proc and /dev of a made-up machine with GPUs and RDMA NICs."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path


class Machine:
    """A device's `path` leads from its host bridge to it: "pci0000:00/0000:00:01.0/..."."""

    def __init__(self, root: Path) -> None:
        self.root, self.sysfs = root, root / "sys"
        self.listing = root / "proc/driver/nvidia/gpus"
        self.gpus: list[str] = []
        self.nics: list[str] = []

    def add_device(self, path: str, numa_node: int, kind: str, vendor: str = "0x1000") -> Path:
        folder = self.sysfs / "devices" / path
        above = path.rpartition("/")[0]
        if "/" in above and not (folder.parent / "class").exists():
            self.add_device(above, numa_node, "0x060400")
        _write(folder, {"class": kind, "vendor": vendor, "numa_node": numa_node})
        _link(self.sysfs / "bus/pci/devices" / folder.name, folder)
        return folder

    def add_gpu(self, path: str, numa_node: int = -1, model: str = "H100") -> str:
        address = self.add_device(path, numa_node, "0x030200", "0x10de").name
        minor = len(self.gpus) ^ 1  # The driver's minor numbers need not follow the bus.
        facts = {"Model": model, "GPU UUID": uuid_of(address), "Device Minor": minor}
        text = "\n".join(f"{name}: \t {value}" for name, value in facts.items())
        _write(self.listing / address, {"information": text})
        _write(self.root / "dev", {f"nvidia{minor}": ""})
        self.gpus.append(address)
        return address

    def add_nic(
        self, name: str, path: str, numa_node: int = -1, gbps: float = 400, state: str = "4: ACTIVE"
    ) -> None:
        device = self.add_device(path, numa_node, "0x020700", "0x15b3")
        folder, verbs = device / "infiniband" / name, f"uverbs{len(self.nics)}"
        port = {"state": state, "rate": f"{gbps:g} Gb/sec (4X NDR)", "link_layer": "InfiniBand"}
        _write(folder / "ports/1", port)
        _write(device / "infiniband_verbs" / verbs, {"ibdev": name})
        _write(self.root / "dev/infiniband", {verbs: ""})
        _link(folder / "device", device)
        _link(self.sysfs / "class/infiniband" / name, folder)
        self.nics.append(name)

    def port_file(self, nic: str, name: str) -> Path:
        return self.sysfs / "class/infiniband" / nic / "ports/1" / name

    def contain(self, numbers: Collection[int], whole_listing: bool = False) -> None:
        """Leaves what a container with only these GPUs sees."""
        for number, address in enumerate(self.gpus):
            if number not in numbers:
                (self.root / f"dev/nvidia{number ^ 1}").unlink()
                if not whole_listing:
                    shutil.rmtree(self.listing / address)


def uuid_of(address: str) -> str:
    return f"GPU-{uuid.UUID(bytes=hashlib.sha256(address.encode()).digest()[:16])}"


def behind_switch(switch: int, port: int) -> str:
    """Each switch has a host bridge of its own, and a PCI domain for each eight."""
    domain, bus = f"{switch // 8:04x}", 0x1A + switch % 8 * 0x18
    steps = [f"pci{domain}:{bus:02x}", f"{domain}:{bus:02x}:01.0", f"{domain}:{bus + 1:02x}:00.0"]
    steps += [f"{domain}:{bus + 2:02x}:{port:02x}.0", f"{domain}:{bus + 3 + port:02x}:00.0"]
    return "/".join(steps)


def training_node(root: Path, scale: int = 1) -> Machine:
    """8 GPUs and 18 NICs, times the scale.

    GPU n shares a switch with mlx5_{n + 2} and mlx5_{n + 10}. mlx5_0 is a slow management port
    beside GPU 0, and mlx5_1, beside GPU 4, is down.
    """
    machine = Machine(root)
    for switch in range(8 * scale):
        first, number, node = switch // 8 * 18, switch % 8, switch // 4
        machine.add_gpu(behind_switch(switch, 0), node)
        for port, offset in ((1, 2), (2, 10)):
            machine.add_nic(f"mlx5_{first + number + offset}", behind_switch(switch, port), node)
        if number == 0:
            machine.add_nic(f"mlx5_{first}", behind_switch(switch, 3), node, gbps=100)
        if number == 4:
            machine.add_nic(f"mlx5_{first + 1}", behind_switch(switch, 3), node, state="1: DOWN")
    return machine


def flat_guest(root: Path, gpus: int = 8, nics: int = 8) -> Machine:
    """A virtual machine in which each device has a PCI domain to itself, and no NUMA node."""
    machine = Machine(root)
    for domain in range(1, gpus + 1):
        machine.add_gpu(f"pci{domain:04x}:00/{domain:04x}:00:00.0")
    for number in range(nics):
        domain = 0x101 + number
        machine.add_nic(f"mlx5_{number}", f"pci{domain:04x}:00/{domain:04x}:00:00.0")
    return machine


def _write(folder: Path, files: Mapping[str, object]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(f"{value}\n")


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(os.path.relpath(target, link.parent))
