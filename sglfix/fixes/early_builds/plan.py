"""Guesses the kernels that a server will ask for. A wrong guess costs CPU time and nothing else."""

import argparse
import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

from sglfix.fixes._shared.launch_command import LaunchCommand

_SHORT_DTYPES = {"half": "float16", "float": "float32"}


class Kernel(NamedTuple):
    name: str
    places: list[str]
    """Of the function that builds it, as `module:name`. The first that exists counts."""
    arguments: dict[str, Any]
    """By the names that any release gives them. The function gets those that it takes."""


def options_of(command: LaunchCommand) -> argparse.Namespace:
    """Stands in for SGLang's parsed arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--device", "--dtype", "--kv-cache-dtype", "--sampling-backend"):
        parser.add_argument(flag, nargs="?")
    parser.add_argument("--enable-dp-attention", nargs="?", const=True)
    parser.set_defaults(tp_size=command.tp, dp_size=command.dp)
    return parser.parse_known_args(command.others)[0]


def foresee(config: Mapping[str, Any], options: Any) -> list[Kernel]:
    """The slowest first, and last what only some requests need. `config` may be empty."""
    if options.device not in (None, "cuda"):
        return []
    kernels = []
    # Otherwise FlashInfer's norm is written in CuTe, and takes no nvcc.
    if os.environ.get("FLASHINFER_USE_CUDA_NORM") == "1" or not find_spec("cutlass"):
        kernels.append(_of_flashinfer("norm"))
    if config.get("num_attention_heads") and config.get("hidden_size"):
        kernels += _of_the_model(config, options)
    kernels.append(_of_sglang("clamp_position", "attention", dtype="int64"))
    kernels.append(_of_sglang("resolve_future_token_ids", "speculative", dtype="int64"))
    kernels.append(_of_sglang("small_field_copy", "memory"))
    kernels.append(_of_sglang("argmax", "sampling", "argmax_jit", dtype="float32"))
    if options.sampling_backend in (None, "flashinfer"):
        kernels.append(_of_flashinfer("sampling"))
    return kernels


def _of_the_model(config: Mapping[str, Any], options: Any) -> list[Kernel]:
    dtype, heads = _dtype(config, options), config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    latent_rope_dim = config.get("qk_rope_head_dim")
    rope_dim = latent_rope_dim or int(head_dim * (config.get("partial_rotary_factor") or 1))
    rope = {"is_neox": not latent_rope_dim, "rope_dim": rope_dim, "dtype": dtype, "q_dtype": dtype}
    kernels = [
        _of_sglang("activation", "activation", dtype=dtype, fast_math=True),
        _of_sglang("fused_rope", "attention", "rope", **rope),
    ]
    if not latent_rope_dim:
        ranks = options.tp_size // (options.dp_size if options.enable_dp_attention else 1)
        own_heads = max(1, (config.get("num_key_value_heads") or heads) // ranks)
        row = own_heads * head_dim * (1 if "fp8" in (options.kv_cache_dtype or "") else 2)
        rows = dict.fromkeys(("row_bytes", "k_row_bytes", "v_row_bytes"), row)
        kernels.append(_of_sglang("kvcache", "kvcache", **rows, num_threads=0))
    if str(config.get("model_type")).startswith("qwen3"):
        kernels.append(_of_sglang("qknorm", "layernorm", "norm", head_dim=head_dim, dtype=dtype))
    return kernels


def _dtype(config: Mapping[str, Any], options: Any) -> str:
    if options.dtype not in (None, "auto"):
        return _SHORT_DTYPES.get(options.dtype, str(options.dtype))
    saved = config.get("dtype") or config.get("torch_dtype")
    return "bfloat16" if "bfloat16" in str(saved) else "float16"


def _of_sglang(name: str, group: str, file: str = "", **arguments: Any) -> Kernel:
    modules = [f"sglang.{each}.{file or name}" for each in ("jit_kernel", f"kernels.ops.{group}")]
    functions = [f"_jit_{name}_module", f"{name}_module"]
    return Kernel(name, [f"{module}:{each}" for module in modules for each in functions], arguments)


def _of_flashinfer(name: str) -> Kernel:
    return Kernel(f"FlashInfer's {name}", [f"flashinfer.jit.{name}:gen_{name}_module"], {})
