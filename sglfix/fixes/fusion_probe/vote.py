"""Votes through a process group's store.

A collective would not do: it cannot tell who is missing, and it could pair up with one of
FlashInfer's own, in which a peer is still stuck.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

_LONGER_THAN_ANY_DEADLINE = timedelta(days=2)


def vote(dist: Any, group: Any, ballot: Any, waiting_for: Callable[[int], None]) -> dict[int, Any]:
    """Every member's ballot, by global rank."""
    store = dist.distributed_c10d._get_process_group_store(group)
    own = dist.get_rank()
    count = store.add(f"sglfix/votes-cast/{own}", 1)
    store.set(f"sglfix/vote-{count}/{own}", json.dumps(ballot))
    ballots = {}
    for rank in dist.get_process_group_ranks(group):
        key = f"sglfix/vote-{count}/{rank}"
        waiting_for(rank)
        store.wait([key], _LONGER_THAN_ANY_DEADLINE)
        ballots[rank] = json.loads(store.get(key))
    return ballots


def summary(causes: Mapping[int, str | None]) -> str:
    """Each cause once, after the ranks that gave it."""
    ranks_with = defaultdict(list)
    for rank, cause in causes.items():
        if cause:
            ranks_with[cause].append(str(rank))
    return "; ".join(
        f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}: {cause}"
        for cause, ranks in ranks_with.items()
    )
