"""Captures SGLang's piecewise prefill graphs from the model itself, without a trace of it."""

import weakref
from typing import Any

from sglfix.patching.site import Function, Patch, Site

# Their forwards depend on the tokens alone, so nothing is lost with Dynamo's guards.
_DENSE = {"llama.LlamaModel", "qwen2.Qwen2Model", "qwen3.Qwen3Model"}
_WITH_EXPERTS = {"qwen3_moe.Qwen3MoeModel"}

_direct_runners: weakref.WeakSet[Any] = weakref.WeakSet()
_newest_runner: list[weakref.ref[Any]] = []


def leave_out_compile_forwards(site: Site) -> None:
    def wrap(warm_up: Function) -> Function:
        def warm_up_unless_direct(self: Any, *args: Any, **kwargs: Any) -> Any:
            _newest_runner[:] = [weakref.ref(self)]
            return None if self in _direct_runners else warm_up(self, *args, **kwargs)

        return warm_up_unless_direct

    site.wrap(wrap)


def capture_without_tracing(site: Site) -> None:
    def wrap(install: Function) -> Function:
        def install_direct(module: Any, *args: Any, **kwargs: Any) -> Any:
            runner = _newest_runner.pop()() if _newest_runner else None
            if not runner or not _suits(runner, module) or "graph_pool" not in kwargs:
                return install(module, *args, **kwargs)
            from sglfix.fixes.prefill_graphs.forward import GraphedForward

            # Other kernels tune themselves, or connect ranks, when they first meet a size.
            is_plain = _name_of(module) in _DENSE and not runner.quant_config
            module.forward = GraphedForward(
                type(module).forward.__get__(module),
                set(runner.compile_config.split_ops),
                kwargs["graph_pool"],
                warms_each_size=not is_plain or runner.tp_size > 1,
                on_capture=lambda: site.acted("sizes captured"),
            )
            _direct_runners.add(runner)
            return module

        return install_direct

    site.wrap(wrap)


def _suits(runner: Any, module: Any) -> bool:
    settings = runner.model_runner.server_args
    return (
        _name_of(module) in _DENSE | _WITH_EXPERTS
        and runner.compile_config.compiler == "eager"
        and runner.device == "cuda"
        # Without this flag, SGLang has no prefill graphs where a batch changes the forward's path.
        and not settings.enforce_piecewise_cuda_graph
        and not settings.enable_flashinfer_allreduce_fusion
        and not settings.enable_torch_compile_debug_mode
        and not getattr(settings, "forward_hooks", None)
    )


def _name_of(module: Any) -> str:
    kind = type(module)
    return f"{kind.__module__}.{kind.__name__}".removeprefix("sglang.srt.models.")


PATCHES: dict[str, Patch] = {
    "trace": capture_without_tracing,
    "compile-forwards": leave_out_compile_forwards,
}
