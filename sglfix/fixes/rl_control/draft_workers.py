"""Gives a speculative worker the weight updates that the scheduler calls and that it lacks."""

from typing import Any

from sglfix.patching.site import Function, Site

_NEEDED_FOR_TENSORS = ("update_weights_from_tensor", "tp_rank", "ps")
"""STANDALONE's worker inherits the method, but not the rank that it reads, in `ps` from 0.5.16."""


def update_target_instead(site: Site) -> None:
    """The scheduler leaves it to the speculative worker to pass tensors on to the target model."""

    def wrap(update: Function) -> Function:
        def update_any_worker(handler: Any, *args: Any, **kwargs: Any) -> Any:
            draft = handler.draft_worker
            for name in _NEEDED_FOR_TENSORS:
                if draft and not hasattr(draft, name) and hasattr(handler.tp_worker, name):
                    setattr(draft, name, getattr(handler.tp_worker, name))
            return update(handler, *args, **kwargs)

        return update_any_worker

    site.wrap(wrap)


def add_updates_of_nothing(site: Site) -> None:
    """These come after the target model's own update, and an NGRAM worker has no weights."""

    def wrap(initialise: Function) -> Function:
        def initialise_with_updates(worker: Any, *args: Any, **kwargs: Any) -> None:
            initialise(worker, *args, **kwargs)
            for name in ("update_weights_from_disk", "update_weights_from_ipc"):
                if name not in vars(type(worker)):  # An inherited one expects a draft model.
                    setattr(worker, name, _update_nothing)

        return initialise_with_updates

    site.wrap(wrap)


def _update_nothing(*args: Any, **kwargs: Any) -> tuple[bool, str]:
    return True, "Succeeded to update model weights."
