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
    # With this option, each data-parallel group takes a call in a step of its own.
    is_local = getattr(scheduler.server_args, "enable_dp_attention_local_control_broadcast", False)
    group = scheduler.attn_tp_cpu_group if is_local else scheduler.tp_cpu_group
    return Vote(sys.modules["torch"].distributed, f"rl-control/{topic}", group)


def exchange(vote: Vote, ballot: Any) -> dict[int, Any]:
    vote.cast(ballot)
    return vote.count(_SECONDS_TO_ARRIVE)


def _holds_memory(request: Any) -> bool:
    slots = request if hasattr(request, "req_pool_idx") else request.kv  # Moved in 0.5.19.
    return slots.req_pool_idx is not None or slots.mamba_pool_idx is not None
