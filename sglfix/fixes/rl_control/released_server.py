"""Refuses requests while a server's memory is released, as they would run over unmapped pages.

They are not held until the resume: a weight update waits for every request that has been let in.
"""

import inspect
from typing import Any

from sglfix.fixes.rl_control.shared_tags import SharedTags
from sglfix.patching.site import Function, Site

_VITAL_TAGS = frozenset({"weights", "kv_cache"})
_RELEASED = "_sglfix_released_tags"


def note_release(site: Site) -> None:
    def wrap(release: Function) -> Function:
        async def noted_release(self: Any, *args: Any, **kwargs: Any) -> Any:
            added = frozenset[str]()
            if self.server_args.enable_memory_saver:
                added = _tags_of(*args, **kwargs).difference(_released(self))
            _released(self).update(added)
            try:
                return await release(self, *args, **kwargs)
            except Exception:
                _released(self).difference_update(added)
                raise

        return noted_release

    site.wrap(wrap)


def note_resume(site: Site) -> None:
    def wrap(resume: Function) -> Function:
        async def noted_resume(self: Any, *args: Any, **kwargs: Any) -> Any:
            released, tags = _released(self), _tags_of(*args, **kwargs)
            if isinstance(released, SharedTags):
                try:  # Another worker's request could overtake this call.
                    return await resume(self, *args, **kwargs)
                finally:
                    released.difference_update(tags)
            # At once, since a later request reaches the scheduler after this call.
            released.difference_update(tags)
            return await resume(self, *args, **kwargs)

        return noted_resume

    site.wrap(wrap)


def refuse_requests(site: Site) -> None:
    def check(manager: Any) -> None:
        if tags := sorted(_released(manager)):
            site.acted("requests refused while released")
            raise ValueError(
                f"The server has released its memory for {' and '.join(tags)}. "
                "Send the request again after /resume_memory_occupation."
            )

    def wrap(send: Function) -> Function:
        def check_and_send(self: Any, *args: Any, **kwargs: Any) -> Any:
            check(self)
            return send(self, *args, **kwargs)

        async def check_and_wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            return await check_and_send(self, *args, **kwargs)

        return check_and_wait if inspect.iscoroutinefunction(send) else check_and_send

    site.wrap(wrap)


def _tags_of(obj: object = None, *args: Any, **kwargs: Any) -> frozenset[str]:
    return _VITAL_TAGS.intersection(getattr(obj, "tags", None) or _VITAL_TAGS)


def _released(manager: Any) -> set[str] | SharedTags:
    if _RELEASED not in vars(manager):
        settings = manager.server_args
        workers = getattr(settings, "tokenizer_worker_num", 1)
        is_shared = settings.enable_memory_saver and workers > 1
        setattr(manager, _RELEASED, SharedTags(_VITAL_TAGS) if is_shared else set())
    tags: set[str] | SharedTags = getattr(manager, _RELEASED)
    return tags
