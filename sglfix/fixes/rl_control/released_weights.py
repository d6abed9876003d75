"""Refuses an update while the weights are released, as it would write to unmapped pages."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from sglfix.fixes.rl_control.attributes import replaced
from sglfix.fixes.rl_control.schedulers import runner_of, scheduler_of
from sglfix.patching.site import Function, Patch, Site

_RELEASED = (
    "The server has released its weights, and has not updated them. Resume them first with "
    "/resume_memory_occupation, then send the whole update again."
)
_BROADCAST_FIELDS = ("names", "dtypes", "shapes", "group_name", "load_format")


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def refuse_with(reply: str, drain: Callable[[Any, Any], None] = _ignore) -> Patch:
    """`drain` takes and drops what the trainer is sending, or the trainer would wait for good."""

    def patch(site: Site) -> None:
        def wrap(update: Function) -> Function:
            def update_unless_released(handler: Any, *args: Any, **kwargs: Any) -> Any:
                if not has_released_weights(handler):
                    return update(handler, *args, **kwargs)
                with suppress(Exception):  # The answer is the same.
                    drain(handler, *args, **kwargs)
                site.acted("updates refused while released")
                site.say(_RELEASED)
                return getattr(site.module, reply)(success=False, message=_RELEASED)

            return update_unless_released

        site.wrap(wrap)

    return patch


def drain_broadcast(handler: Any, recv_req: Any) -> None:
    runner = runner_of(handler)
    updater = getattr(runner, "weight_updater", None)
    if receive := getattr(updater, "receive_weights_from_distributed", None):
        receive(**{name: getattr(recv_req, name) for name in _BROADCAST_FIELDS})
        return
    # Before 0.5.21, one function both receives and loads.
    with replaced(runner, "model", SimpleNamespace(load_weights=_ignore)):
        handler.tp_worker.update_weights_from_distributed(recv_req)


def drain_ipc(handler: Any, recv_req: Any) -> None:
    """The checkpoint-engine that SGLang pins has no way to tell its sender of an error."""
    module = import_module("sglang.srt.checkpoint_engine.checkpoint_engine_worker")
    worker = module.SGLangCheckpointEngineWorkerExtensionImpl(runner_of(handler))
    worker.get_model_loader = worker.get_post_hook = lambda: _ignore
    worker.update_weights_from_ipc(recv_req.zmq_handles)


def has_released_weights(handler: Any) -> bool:
    if "weights" not in getattr(handler, "offload_tags", ()):
        return False
    # Without the memory saver a release frees nothing. The oldest adapters do not say.
    is_saving = getattr(handler.memory_saver_adapter, "enabled", None)
    if is_saving is None:
        is_saving = scheduler_of(handler).server_args.enable_memory_saver
    return bool(is_saving)
