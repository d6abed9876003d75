"""Run as `sglang serve`: asks SGLang and FlashInfer for a Qwen3's kernels, as its layers would."""

import importlib
import json
import sys
import threading
from types import SimpleNamespace
from unittest.mock import patch

import sglfix

# isort: split
import sglang
import torch

if "--config" in sys.argv:  # The launcher cannot tell the model.
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import ServerArgs

    runner = SimpleNamespace(model_config=ModelConfig("model"))
    runner.server_args = ServerArgs("dummy", device="cuda", tp_size=2)
    for _rank in range(2):
        try:
            ModelRunner.load_model(runner)
        except AttributeError:
            print("the weights would load here")
for thread in threading.enumerate():
    if thread.name == "sglfix builds":
        thread.join()

import flashinfer  # noqa: E402

is_old = sglang.__version__.startswith("0.")
utils = importlib.import_module(f"sglang.srt.utils.{'common' if is_old else 'device'}")
utils.is_flashinfer_available = torch.cuda.is_available = lambda: True
with patch.dict(vars(utils), current_platform=SimpleNamespace(is_cuda=lambda: True)):
    utils.set_cuda_arch()
flashinfer.jit.norm.gen_norm_module().build_and_load()
flashinfer.jit.sampling.gen_sampling_module().build_and_load()
if is_old:
    from sglang.jit_kernel import activation, clamp_position, kvcache, norm, rope
    from sglang.jit_kernel.resolve_future_token_ids import _jit_resolve_future_token_ids_module

    activation._jit_activation_module(torch.bfloat16)
    rope._jit_fused_rope_module(True, 128, torch.bfloat16)
    _jit_resolve_future_token_ids_module(torch.int64)
else:
    from sglang.kernels.ops.activation.activation import activation_module
    from sglang.kernels.ops.attention import clamp_position, rope
    from sglang.kernels.ops.kvcache import kvcache
    from sglang.kernels.ops.layernorm import norm
    from sglang.kernels.ops.memory.small_field_copy import _jit_small_field_copy_module
    from sglang.kernels.ops.sampling.argmax_jit import _jit_argmax_module

    _jit_small_field_copy_module()
    _jit_argmax_module(torch.float32)
    activation_module(torch.bfloat16, fast_math=True)
    rope._jit_fused_rope_module(True, 128, torch.bfloat16, torch.bfloat16)
clamp_position._jit_clamp_position_module(torch.int64)
clamp_position._jit_clamp_position_module(torch.int32)  # No server asks for this one.
assert kvcache.can_use_store_cache(4 * 128 * 2)
assert norm.can_use_fused_inplace_qknorm(128, torch.bfloat16)
print(json.dumps(sglfix.status()))
