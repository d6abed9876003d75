"""Tells every rank what the others found, through torch's key-value store.

A collective would hang or go astray if one node ran without this fix.
"""

import json
import socket
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from sglfix.fixes.deepgemm_guard.canary import Operation

_SECONDS_TO_ARRIVE = 60
_SECONDS_TO_FINISH = 3600


class Fault(NamedTuple):
    operation: Operation
    reason: str
    undo: str


class Ballot:
    def __init__(self, distributed: Any) -> None:
        if distributed.is_initialized():
            self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
            store = distributed.distributed_c10d._get_default_store()
        else:
            self.rank, self.size, store = 0, 1, distributed.HashStore()
        self._store = distributed.PrefixStore("sglfix/deepgemm-guard", store)
        self._store.set(f"here/{self.rank}", "")

    def is_first_on_node(self, task: object) -> bool:
        return bool(self._store.add(f"task/{socket.gethostname()}/{task}", 1) == 1)

    def cast(self, faults: list[Fault]) -> None:
        self._store.set(f"faults/{self.rank}", json.dumps(faults))

    def count(self) -> list[tuple[int, Fault]]:
        present = self._wait_for("here", range(self.size), _SECONDS_TO_ARRIVE)
        finished = self._wait_for("faults", present, _SECONDS_TO_FINISH)
        return [
            (rank, Fault(*fault))
            for rank in finished
            for fault in json.loads(self._store.get(f"faults/{rank}"))
        ]

    def _wait_for(self, kind: str, ranks: Iterable[int], seconds: float) -> list[int]:
        keys, deadline = {rank: f"{kind}/{rank}" for rank in ranks}, time.monotonic() + seconds
        while not self._store.check(list(keys.values())) and time.monotonic() < deadline:
            time.sleep(0.01)
        return [rank for rank, key in keys.items() if self._store.check([key])]
