"""Puts off the repacking that begins and ends an update, until the weights are back.

These calls are not refused, since for many models they touch nothing and SGLang accepts them.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from sglfix.fixes.rl_control.released_weights import has_released_weights
from sglfix.patching.site import Function, Site

_is_released: ContextVar[bool] = ContextVar("is_released", default=False)
_put_off: list[Callable[[], object]] = []


def note_release(site: Site) -> None:
    def wrap(call: Function) -> Function:
        def call_and_note(handler: Any, *args: Any, **kwargs: Any) -> Any:
            token = _is_released.set(has_released_weights(handler))
            try:
                return call(handler, *args, **kwargs)
            finally:
                _is_released.reset(token)

        return call_and_note

    site.wrap(wrap)


def put_off(site: Site) -> None:
    def wrap(repack: Function) -> Function:
        def repack_now_or_later(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not _is_released.get():
                return repack(self, *args, **kwargs)
            site.acted("repacks put off")
            _put_off.append(lambda: repack(self, *args, **kwargs))
            # What the end of an update reports needs no weights, and belongs in this answer.
            check = getattr(site.module, "_unpaired_weight_halves_error", None)
            return check(self.get_model()) if check else None

        return repack_now_or_later

    site.wrap(wrap)


def catch_up(site: Site) -> None:
    def wrap(resume: Function) -> Function:
        def resume_and_repack(handler: Any, *args: Any, **kwargs: Any) -> Any:
            reply = resume(handler, *args, **kwargs)
            while _put_off and not has_released_weights(handler):
                _put_off.pop(0)()
            return reply

        return resume_and_repack

    site.wrap(wrap)
