"""Leaves every rank with the same, whole weights when an update from disk cannot be made."""

import copy
import traceback
from pathlib import Path
from typing import Any

from sglfix.fixes._shared.vote import summary
from sglfix.fixes.rl_control.schedulers import exchange, open_vote, runner_of, scheduler_of
from sglfix.host.files import is_file, is_folder
from sglfix.host.weight_files import PATTERNS, check_weight_files
from sglfix.patching.site import Function, Site

_SAFETENSORS = ("*.safetensors",)
_PATTERNS_BY_FORMAT = {
    "auto": PATTERNS,
    "safetensors": _SAFETENSORS,
    "fastsafetensors": _SAFETENSORS,
    "pt": ("*.pt",),
}
_MOST_FILES_NAMED = 3
_ROLLED_BACK = "Rolling back"
"""SGLang says so when it has failed once, and then loaded the new weights after all."""
_UNCHANGED = "The weights are unchanged."


def check_files_first(site: Site) -> None:
    """SGLang writes each file into the model as it reads it, so a later look would be too late."""

    def wrap(update: Function) -> Function:
        def update_from_whole_files(handler: Any, recv_req: Any, *args: Any, **kwargs: Any) -> Any:
            vote = open_vote(scheduler_of(handler), "files")
            if problems := summary(exchange(vote, _problem_with_files(recv_req))):
                return _failure(site, recv_req, problems, _UNCHANGED)
            return update(handler, recv_req, *args, **kwargs)

        return update_from_whole_files

    site.wrap(wrap)


def reload_after_failure(site: Site) -> None:
    """SGLang's own rollback reads the new path again, and dies of the same error."""

    def wrap(update: Function) -> Function:
        def update_or_reload(handler: Any, recv_req: Any, *args: Any, **kwargs: Any) -> Any:
            runner = runner_of(handler)
            old_path, old_config = runner.model_config.model_path, runner.load_config
            vote = open_vote(scheduler_of(handler), "load")
            try:
                reply = update(handler, recv_req, *args, **kwargs)
            except Exception as error:
                if runner.load_config is not old_config:  # The load is done: this is another fault.
                    raise
                first = error.__context__ or error
                cause, is_changed = f"{type(first).__name__}: {first}", _came_while_writing(error)
            else:
                is_loaded = runner.load_config is not old_config
                cause = "" if is_loaded else reply.message
                is_changed = is_loaded or _ROLLED_BACK in cause
            ballots = exchange(vote, (cause, is_changed))
            if not (causes := summary({rank: each[0] for rank, each in ballots.items()})):
                return reply
            runner.model_config.model_path = old_path
            if not any(is_changed for _, is_changed in ballots.values()):
                return _failure(site, recv_req, causes, _UNCHANGED)

            site.say(f"reloading {old_path}, as a weight update failed part of the way: {causes}")
            undoing, config = copy.copy(recv_req), runner.load_config
            undoing.model_path, undoing.load_format = old_path, old_config.load_format.value
            if hasattr(undoing, "weight_version"):
                undoing.weight_version = None
            reply = update(handler, undoing, *args, **kwargs)
            if runner.load_config is config:
                raise RuntimeError(f"the weights are a mix of two models: {reply.message}")
            return _failure(site, recv_req, causes, f"The weights were reloaded from {old_path}.")

        return update_or_reload

    site.wrap(wrap)


def _problem_with_files(request: Any) -> str | None:
    if not (patterns := _PATTERNS_BY_FORMAT.get(request.load_format)):
        return None
    path = Path(request.model_path)
    if not is_folder(path):  # A relative path may name a model on a hub.
        return "there is no such folder" if path.is_absolute() and not is_file(path) else None
    problems = check_weight_files(path, patterns).problems
    named, rest = problems[:_MOST_FILES_NAMED], problems[_MOST_FILES_NAMED:]
    return ", ".join(named + [f"and {len(rest)} more"] * bool(rest))


def _came_while_writing(error: BaseException) -> bool:
    errors = filter(None, (error, error.__context__))
    frames = (frame for each in errors for frame, _ in traceback.walk_tb(each.__traceback__))
    return any(frame.f_code.co_name == "model_load_weights" for frame in frames)


def _failure(site: Site, request: Any, causes: str, outcome: str) -> Any:
    message = f"Cannot update the weights from {request.model_path} ({causes}). {outcome}"
    site.acted("bad updates refused")
    site.say(message)
    return site.module.UpdateWeightFromDiskReqOutput(success=False, message=message)
