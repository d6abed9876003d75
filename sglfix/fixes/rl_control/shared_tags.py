"""The tags that are released, for tokenizer workers that are each a process of their own."""

import hashlib
import multiprocessing
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path


class SharedTags:
    """An empty file for each tag, beside the one from which the workers read their arguments."""

    def __init__(self, tags: Iterable[str]) -> None:
        # The workers inherit this key. A later launch has another, even if its pid is the same.
        launch = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:16]
        stem = f"/dev/shm/sglfix-released-{os.getppid()}-{launch}"
        self._files = {tag: Path(f"{stem}-{tag}") for tag in tags}

    def __iter__(self) -> Iterator[str]:
        return (tag for tag, file in self._files.items() if os.access(file, os.F_OK))

    def update(self, tags: Iterable[str]) -> None:
        for tag in tags:
            with suppress(OSError):  # The release must go through all the same.
                self._files[tag].touch()

    def difference_update(self, tags: Iterable[str]) -> None:
        for tag in tags:
            with suppress(OSError):
                self._files[tag].unlink()
