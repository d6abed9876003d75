"""What a scheduler has in hand, and how it hears from the ranks that got the same call."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sglfix.fixes._shared.vote import Vote

_SECONDS_TO_ARRIVE = 30
"""The ranks take a call in the same step, so one that is this late runs without the fix."""


def scheduler_of(handler: Any) -> Any:
    """From 0.5.13, a part of the scheduler handles these calls."""
    return getattr(handler.flush_cache, "__self__", handler)


def runner_of(handler: Any) -> Any:
    """The target model's. Before 0.5.4, an overlap scheduler's worker holds the real one."""
    return getattr(handler.tp_worker, "worker", handler.tp_worker).model_runner


def runner_behind(updater: Any) -> Any:
    """From 0.5.16, a part of the runner loads its weights."""
    return updater.get_model_runner() if hasattr(updater, "get_model_runner") else updater


def is_unfinished(batch: Any) -> bool:
    return bool(batch) and not all(request.finished() for request in batch.reqs)


@contextmanager
def without_paused_queue(scheduler: Any) -> Iterator[None]:
    """Hides the queue of a paused scheduler, if its requests have no memory to lose."""
    queue = scheduler.waiting_queue
    if not getattr(scheduler, "_engine_paused", False) or any(map(_holds_memory, queue)):
        yield
        return
    scheduler.waiting_queue = []
    try:
        yield
    finally:
        scheduler.waiting_queue = queue


def open_vote(scheduler: Any, topic: str) -> Vote:
    return Vote(sys.modules["torch"].distributed, f"rl-control/{topic}", _group_of(scheduler))


def exchange(vote: Vote, ballot: Any) -> dict[int, Any]:
    vote.cast(ballot)
    return vote.count(_SECONDS_TO_ARRIVE)


class Ranks:
    """For calls that come in thousands, where each vote would leave its keys in the store.

    A collective is safe once one vote has shown that every rank will join it.
    """

    def __init__(self, scheduler: Any) -> None:
        vote = open_vote(scheduler, "roll-call")
        self.count, self._group = len(vote.members), _group_of(scheduler)
        is_full = len(exchange(vote, None)) == self.count
        # A rank that came late has heard from all the others, but they have given up on it.
        verdicts = exchange(open_vote(scheduler, "roll-call"), is_full).values()
        self.all_have_the_fix = len(verdicts) == self.count and all(verdicts)

    def highest(self, number: int) -> int:
        if self.count == 1:
            return number
        torch = sys.modules["torch"]
        shared = torch.tensor(int(number), device="cpu")
        torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX, self._group)
        return int(shared)


def _group_of(scheduler: Any) -> Any:
    # With this option, each data-parallel group takes a call in a step of its own.
    is_local = getattr(scheduler.server_args, "enable_dp_attention_local_control_broadcast", False)
    return scheduler.attn_tp_cpu_group if is_local else scheduler.tp_cpu_group


def _holds_memory(request: Any) -> bool:
    slots = request if hasattr(request, "req_pool_idx") else request.kv  # Moved in 0.5.19.
    return slots.req_pool_idx is not None or slots.mamba_pool_idx is not None
