"""Reports an error in a draft model's update. The target model checks each of the draft's tokens,
so the server can go on."""

from contextvars import ContextVar
from typing import Any

from sglfix.fixes._shared.vote import summary
from sglfix.fixes.rl_control.schedulers import exchange, open_vote, runner_behind, scheduler_of
from sglfix.patching.site import Function, Site

_errors_in_update: ContextVar[list[str] | None] = ContextVar("draft_errors", default=None)


def keep_from_update(site: Site) -> None:
    """The update must run on, or this rank's target model could differ from the others'."""

    def wrap(load: Function) -> Function:
        def load_and_note(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return load(self, *args, **kwargs)
            except Exception as error:
                runner = runner_behind(self)
                if (errors := _errors_in_update.get()) is None or not runner.is_draft_worker:
                    raise
                errors.append(f"{type(error).__name__}: {error}")
                return True, ""

        return load_and_note

    site.wrap(wrap)


def report(site: Site) -> None:
    def wrap(update: Function) -> Function:
        def update_and_report(handler: Any, *args: Any, **kwargs: Any) -> Any:
            if not handler.draft_worker:
                return update(handler, *args, **kwargs)
            vote = open_vote(scheduler_of(handler), "draft")
            errors: list[str] = []
            token = _errors_in_update.set(errors)
            try:
                reply = update(handler, *args, **kwargs)
            finally:
                _errors_in_update.reset(token)
            if causes := summary(exchange(vote, errors[0] if errors else None)):
                rest = "The rest of the update was made." if reply.success else reply.message
                reply.success = False
                reply.message = (
                    f"The draft model could not take the update ({causes}), and may have a mix of "
                    f"old and new weights. {rest}"
                )
                site.acted("draft updates failed")
                site.say(reply.message)
            return reply

        return update_and_report

    site.wrap(wrap)
