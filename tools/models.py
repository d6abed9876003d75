"""Writes small random checkpoints whose outputs can be compared between two servers.

With plain random weights the two best logits, or experts, are often a rounding error apart. Here
each token's embedding picks the next token and the experts by a wide margin, while attention and
the MLPs still move the log-probabilities.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tools import ROOT

_COMMON = {
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
_LLAMA = _COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 128256,
}
# Two layers of DeepSeek-V3 as one rank of eight sees them, with 32 experts.
_DEEPSEEK = _COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 2304,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "n_routed_experts": 32,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 32000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 1.0,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    },
}
_BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_EIGHT_BILLION = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_THREE_LAYERS_OF_SEVENTY_BILLION = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 3,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
_SMALL_LLAMA_FP8 = _LLAMA | {
    "num_hidden_layers": 3,
    "vocab_size": 32000,
    "quantization_config": _BLOCK_FP8,
}
_QWEN3 = _LLAMA | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 128,
    "attention_bias": False,
}
# Qwen3-30B-A3B's depth and width, with an eighth of its experts.
_DEEP_MOE = _QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "moe_intermediate_size": 768,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}
_TINY = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 1024,
}
_TINY_CHAT = _LLAMA | _TINY | {"num_hidden_layers": 1, "vocab_size": 49152}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "llama-8b": _LLAMA | _EIGHT_BILLION | {"max_position_embeddings": 131072},
    "wide-llama": _LLAMA | _THREE_LAYERS_OF_SEVENTY_BILLION,
    "qwen2": _LLAMA | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"},
    "qwen3": _QWEN3,
    "qwen3-fp8": _QWEN3 | {"num_hidden_layers": 3, "quantization_config": _BLOCK_FP8},
    "qwen3-moe": _DEEP_MOE | {"num_hidden_layers": 3},
    "deep-moe": _DEEP_MOE,
    "small-llama-fp8": _SMALL_LLAMA_FP8,
    "draft-fp8": _SMALL_LLAMA_FP8 | {"intermediate_size": 2048, "num_hidden_layers": 1},
    "deepseek": _DEEPSEEK,
    "deepseek-fp8": _DEEPSEEK | {"quantization_config": _BLOCK_FP8},
    # With a third layer, an MoE layer's all-reduce can be fused into the next layer.
    "deepseek-3": _DEEPSEEK | {"num_hidden_layers": 3},
    "deepseek-3-fp8": _DEEPSEEK | {"num_hidden_layers": 3, "quantization_config": _BLOCK_FP8},
    "tiny-llama": _LLAMA | _TINY,
    "tiny-chat": _TINY_CHAT,
    # Every logit is exactly 1, so that logit_bias and the penalties alone choose each token.
    "tiny-flat": _TINY_CHAT,
    # For long runs whose tokens do not matter: most of a step on a CPU is the output layer.
    "tiny-narrow": _TINY_CHAT | {"hidden_size": 32, "torch_dtype": "float32"},
    "tiny-llama-fp8": _LLAMA | _TINY | {"quantization_config": _BLOCK_FP8},
    "tiny-deepseek": _DEEPSEEK | _TINY | {"moe_intermediate_size": 32, "q_lora_rank": 64},
}
_LAYER_GAIN = 0.3
_WINNING_LOGIT = 12.0
_ROUTING_MARK = 4.0
_SHARD_BYTES = 5 * 10**9


def write_config(name: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return folder


def checkpoint(name: str, parent: Path, seed: int = 0, python: str | Path = sys.executable) -> Path:
    """Written by a child, so that the caller needs no torch and keeps no GPU memory."""
    folder = parent / f"{name}-{seed}"
    subprocess.run([python, "-m", "tools.models", name, folder, str(seed)], cwd=ROOT, check=True)
    return folder


def _write_checkpoint(name: str, folder: Path, seed: int) -> None:
    import torch

    config = CONFIGS[name]
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(seed)
    experts = config.get("n_routed_experts") or config.get("num_experts", 0)
    tensors = {}

    def keep(key: str, weight: Any) -> None:
        if name == "tiny-flat":
            weight.fill_(0 if "_proj" in key else 1 / hidden if key == "lm_head.weight" else 1)
        tensors[key] = weight.bfloat16().cpu()
        if "quantization_config" in config and "_proj" in key:
            blocks, scales = _in_fp8_blocks(torch, weight)
            tensors[key], tensors[f"{key}_scale_inv"] = blocks.cpu(), scales.cpu()

    for key, shape in _layer_shapes(config).items():
        weight = torch.ones(shape) if len(shape) == 1 else torch.randn(shape) / shape[1] ** 0.5
        if key.endswith(("o_proj.weight", "down_proj.weight")):
            weight *= _LAYER_GAIN
        elif key.endswith("mlp.gate.weight"):
            weight = torch.eye(experts, hidden)
        elif key.endswith("bias"):
            weight.zero_()
        keep(key, weight)
    embedding = torch.randn(vocabulary, hidden)
    if experts:
        # The first dimensions mark four neighbouring experts, and the router reads only those.
        chosen = (torch.randint(experts, (vocabulary, 1)) + torch.arange(4)) % experts
        embedding[:, :experts] = -_ROUTING_MARK
        embedding.scatter_(1, chosen, _ROUTING_MARK)
    winner = embedding[torch.randperm(vocabulary)] * (_WINNING_LOGIT / hidden)
    keep("lm_head.weight", winner + torch.randn(vocabulary, hidden) / hidden**0.5)
    keep("model.embed_tokens.weight", embedding)
    _save(tensors, write_config(name, folder))


def _save(tensors: dict[str, Any], folder: Path) -> None:
    from huggingface_hub import split_torch_state_dict_into_shards
    from safetensors.torch import save_file

    shards = split_torch_state_dict_into_shards(tensors, max_shard_size=_SHARD_BYTES)

    def save(file: str) -> None:
        save_file({key: tensors[key] for key in shards.filename_to_tensors[file]}, folder / file)

    with ThreadPoolExecutor() as pool:
        list(pool.map(save, shards.filename_to_tensors))
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _in_fp8_blocks(torch: Any, weight: Any) -> tuple[Any, Any]:
    largest = torch.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
    scales = largest / torch.finfo(torch.float8_e4m3fn).max
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (weight / spread[: len(weight)]).to(torch.float8_e4m3fn), scales


def _layer_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden = config["hidden_size"]
    shapes: dict[str, tuple[int, ...]] = {"model.norm.weight": (hidden,)}
    for layer in range(config["num_hidden_layers"]):
        parts = {f"self_attn.{key}": shape for key, shape in _attention_shapes(config).items()}
        parts |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
        mlps = {"mlp": config["intermediate_size"]}
        if layer >= config.get("first_k_dense_replace", sys.maxsize):
            experts = config["n_routed_experts"]
            names = ["mlp.shared_experts", *(f"mlp.experts.{each}" for each in range(experts))]
            mlps = dict.fromkeys(names, config["moe_intermediate_size"])
            parts["mlp.gate"] = (experts, hidden)
            shapes[f"model.layers.{layer}.mlp.gate.e_score_correction_bias"] = (experts,)
        elif experts := config.get("num_experts"):
            names = [f"mlp.experts.{each}" for each in range(experts)]
            mlps = dict.fromkeys(names, config["moe_intermediate_size"])
            parts["mlp.gate"] = (experts, hidden)
        if config["model_type"] == "qwen2":
            for key in (f"self_attn.{each}_proj" for each in "qkv"):
                shapes[f"model.layers.{layer}.{key}.bias"] = parts[key][:1]
        for mlp, width in mlps.items():
            parts[f"{mlp}.gate_proj"] = parts[f"{mlp}.up_proj"] = (width, hidden)
            parts[f"{mlp}.down_proj"] = (hidden, width)
        shapes |= {f"model.layers.{layer}.{key}.weight": shape for key, shape in parts.items()}
    return shapes


def _attention_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if "kv_lora_rank" not in config:
        kv_shape = (hidden // heads * config["num_key_value_heads"], hidden)
        square = (hidden, hidden)
        shapes = {"q_proj": square, "k_proj": kv_shape, "v_proj": kv_shape, "o_proj": square}
        norms = ("q_norm", "k_norm") if config["model_type"].startswith("qwen3") else ()
        return {**shapes, **dict.fromkeys(norms, (hidden // heads,))}
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotary, value = (config[f"{kind}_head_dim"] for kind in ("qk_nope", "qk_rope", "v"))
    return {
        "q_a_proj": (q_rank, hidden),
        "q_a_layernorm": (q_rank,),
        "q_b_proj": (heads * (plain + rotary), q_rank),
        "kv_a_proj_with_mqa": (kv_rank + rotary, hidden),
        "kv_a_layernorm": (kv_rank,),
        "kv_b_proj": (heads * (plain + value), kv_rank),
        "o_proj": (hidden, heads * value),
    }


if __name__ == "__main__":
    _write_checkpoint(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
