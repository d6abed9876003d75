"""With this folder on PYTHONPATH, every process of a server runs on the simulated GPU."""

import contextlib
import gc
import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import wrapt


@wrapt.when_imported("sglang")
def simulate(sglang):
    import simulated_gpu

    simulated_gpu.install()
    if sglang.__version__.startswith("0.4."):
        simulated_gpu.install_kernel_libraries()


@wrapt.when_imported("sglang.srt.distributed.parallel_state")
def simulate_peers(state):
    """Gives the only rank the custom all-reduce that it would have with peer GPUs."""
    if os.environ.get("SIMULATED_GPU_HAS_PEERS"):
        communicator = SimpleNamespace(capture=contextlib.nullcontext, disabled=True)
        state.GroupCoordinator.ca_comm = property(lambda _: communicator, lambda *_: None)


@wrapt.when_imported("sglang.srt.server_args")
def simulate_prefill_graphs(arguments):
    """SGLang keeps them for NVIDIA GPUs, and registers its operators for those alone."""
    if not os.environ.get("SIMULATED_GPU_HAS_PREFILL_GRAPHS"):
        return
    torch, common = sys.modules["torch"], sys.modules["sglang.srt.utils.common"]
    arguments.is_cpu = lambda: False
    sys.modules["sgl_kernel"].weak_ref_tensor = torch.Tensor.detach
    with mock.patch.object(common, "is_cuda", lambda: True):
        importlib.import_module("sglang.srt.compilation.weak_ref_tensor")

    @wrapt.when_imported("sglang.srt.layers.radix_attention")
    def attend_on_the_cpu(attention):
        def attend(*args, **kwargs):
            gpu = sys.modules["simulated_gpu"]
            gpu.note("attention", tokens=len(args[0]), in_capture=gpu.driver.capturing)

        common.sglang_lib.impl("unified_attention_with_output", attend, "CPU")


@wrapt.when_imported("sglang.srt.models.llama")
def watch_captures(llama):
    """Journals each forward, and each thaw of the imports."""
    if not os.environ.get("SIMULATED_GPU_WATCHES"):
        return
    gpu, forward, unfreeze = sys.modules["simulated_gpu"], llama.LlamaModel.forward, gc.unfreeze

    def noted_forward(*args, **kwargs):
        gpu.note("forward", in_capture=gpu.driver.capturing)
        return forward(*args, **kwargs)

    llama.LlamaModel.forward = noted_forward
    gc.unfreeze = lambda: gpu.note("unfreeze") or unfreeze()


@wrapt.when_imported("sglang.srt.layers.deep_gemm_wrapper.configurer")
def simulate_deepgemm(configurer):
    """SGLang's own test, with the answers of a Hopper GPU."""
    if os.environ.get("SIMULATED_GPU_HAS_DEEPGEMM"):
        configurer._is_cuda, configurer.get_device_sm = True, lambda: 90
        configurer.ENABLE_JIT_DEEPGEMM = configurer._compute_enable_deep_gemm()
        configurer._DEEPGEMM_BUILD = "cuda"


@wrapt.when_imported("sglang.srt.layers.quantization.fp8")
def simulate_fp8_hardware(fp8):
    """Takes SGLang's GPU path for FP8 layers. Only DeepGEMM's kernel computes anything."""
    kernels = sys.modules.get(f"{fp8.__name__}_kernel")  # The newest releases have moved it.
    is_wanted = kernels and os.environ.get("SIMULATED_GPU_HAS_DEEPGEMM")
    if is_wanted and hasattr(fp8.torch.ops.sglang, "deep_gemm_fp8_fp8_bf16_nt"):
        torch, fp8._is_cpu = fp8.torch, False
        kernels.enable_sgl_per_token_group_quant_8bit = True
        kernels.sgl_per_token_group_quant_8bit = lambda *args, **kwargs: None
        kernels.sgl_per_token_group_quant_8bit_jit = kernels.sgl_per_token_group_quant_8bit
        on_cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
        operator = torch.ops.sglang.deep_gemm_fp8_fp8_bf16_nt.default
        kernels.deep_gemm_fp8_fp8_bf16_nt = lambda *args: operator.redispatch(on_cuda, *args)
        kernels.get_device_name = torch.cuda.get_device_name
