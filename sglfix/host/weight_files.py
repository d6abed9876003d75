"""Finds a model folder's weight files that are missing or cut, from their headers alone."""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sglfix.host.files import is_file

PATTERNS = ("*.safetensors", "*.bin", "*.pt")

INDEX = "model.safetensors.index.json"
_TRAINING_STATE = (
    "training_args.bin",
    "optimizer.bin",
    "optimizer.pt",
    "scheduler.pt",
    "scaler.pt",
)
_SHARD = re.compile(r"(?P<stem>.*-)(?P<number>\d{1,6})(?P<rest>-of-0*(?P<count>\d{1,4})\.\w+)")
_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # The safetensors library refuses a larger one.
_ZIP_START = b"PK"
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class WeightFiles(NamedTuple):
    present: list[Path]
    """The files that a loader would read. Empty if the folder has no weights."""
    missing: list[str]
    """Names that the index or the shards' numbering promises, and that are not there."""
    damaged: dict[str, str]
    """What is wrong with each cut or unreadable file, by name: "is cut: it has 5 of 9 bytes"."""
    total_bytes: int

    @property
    def problems(self) -> list[str]:
        """One phrase for each bad file. A folder with no weights at all has none."""
        missing = [f"{name} is missing" for name in self.missing]
        return missing + [f"{name} {damage}" for name, damage in self.damaged.items()]


def check_weight_files(folder: Path, patterns: Sequence[str] = PATTERNS) -> WeightFiles:
    """Checks the files of the first pattern that matches any, as Hugging Face loaders choose."""
    names = next(filter(None, (_names_in(folder, pattern) for pattern in patterns)), set())
    is_indexed = is_file(folder / INDEX) and all(name.endswith(".safetensors") for name in names)
    try:
        promised = _names_in_index(folder) if is_indexed else names | set(_lost_shards(names))
    except (OSError, *_MALFORMED):
        return WeightFiles([], [], {INDEX: "is cut, or is no index"}, 0)
    present = [folder / name for name in sorted(promised) if is_file(folder / name)]
    return WeightFiles(
        present,
        missing=[name for name in sorted(promised) if not is_file(folder / name)],
        damaged={path.name: damage for path in present if (damage := damage_of(path))},
        total_bytes=sum(path.stat().st_size for path in present),
    )


def damage_of(path: Path) -> str | None:
    """None for a whole file, and for one in torch's old format, which does not state its size."""
    try:
        with path.open("rb") as file:
            start, size = file.read(_LENGTH_BYTES), path.stat().st_size
            if len(start) < _LENGTH_BYTES:
                return f"is cut: it has {size} bytes"
            if start == b"version ":
                return "is a Git LFS pointer"
            if path.suffix != ".safetensors":
                is_cut = start.startswith(_ZIP_START) and not zipfile.is_zipfile(file)
                return "is cut" if is_cut else None
            header_bytes = int.from_bytes(start, "little")
            if header_bytes > _LARGEST_HEADER:
                return "is no safetensors file"
            if size < _LENGTH_BYTES + header_bytes:
                return f"is cut inside its header: it has {size} bytes"
            expected = _LENGTH_BYTES + header_bytes + _data_bytes(file.read(header_bytes))
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    except _MALFORMED:
        return "is no safetensors file"
    if size < expected:
        return f"is cut: it has {size} of {expected} bytes"
    return f"has {size - expected} bytes after its last tensor" if size > expected else None


def read_tensors(path: Path) -> dict[str, Any]:
    """Each tensor's `dtype`, `shape` and `data_offsets`, for a whole safetensors file."""
    with path.open("rb") as file:
        return _tensors_in(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))


def _tensors_in(header: bytes) -> dict[str, Any]:
    return {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}


def _data_bytes(header: bytes) -> int:
    tensors = _tensors_in(header).values()
    return max((int(tensor["data_offsets"][1]) for tensor in tensors), default=0)


def _names_in(folder: Path, pattern: str) -> set[str]:
    try:
        names = {path.name for path in folder.glob(pattern)}
    except OSError:
        return set()
    return {
        name for name in names if not name.startswith(".") and not name.endswith(_TRAINING_STATE)
    }


def _names_in_index(folder: Path) -> set[str]:
    return set(map(str, json.loads((folder / INDEX).read_bytes())["weight_map"].values()))


def _lost_shards(names: Iterable[str]) -> Iterator[str]:
    """An index is written last, so a save that was cut short has only its names to show it."""
    shards = list(filter(None, map(_SHARD.fullmatch, names)))
    for stem, rest in {shard.group("stem", "rest") for shard in shards}:
        series = [shard for shard in shards if shard.group("stem", "rest") == (stem, rest)]
        numbers = {int(shard["number"]) for shard in series}
        first, width = min(1, *numbers), len(series[0]["number"])
        for number in set(range(first, first + int(series[0]["count"]))) - numbers:
            yield f"{stem}{number:0{width}}{rest}"
