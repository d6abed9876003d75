"""Drives single layers of the real SGLang on the simulated GPU, and prints the outcome as JSON."""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import sglang  # Starts the simulator.
import simulated_gpu
import torch

import sglfix


def warm_up_and_capture(forward):
    forward()
    forward()
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        return forward()


def branches_on_capture():
    """Compiled code with the fault, at a site that sglfix does not know."""

    def only_in_capture(x):
        return x * 2

    @torch.compile
    def forward(x):
        x = x + 1
        return only_in_capture(x) if torch.cuda.is_current_stream_capturing() else x

    return lambda: forward(torch.ones(1))


def draft_runner():
    from sglang.srt.speculative.eagle_draft_cuda_graph_runner import EAGLEDraftCudaGraphRunner

    forward = branches_on_capture()
    forward()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    return EAGLEDraftCudaGraphRunner._capture_graph(None, graph, None, stream, forward).item()


def compiles_again_after_capture():
    def fail():
        if torch.cuda.is_current_stream_capturing():
            raise MemoryError

    try:
        warm_up_and_capture(fail)
    except MemoryError:
        torch.compile(lambda x: x + 1)(torch.ones(1))


def capture_begun_in_compiled_code():
    graph = torch.cuda.CUDAGraph()

    @torch.compile
    def forward(x):
        graph.capture_begin()
        graph.capture_end()
        return x + 1

    return forward(torch.ones(1)).item()


def use_default_server_args(model):
    from sglang.srt.server_args import ServerArgs, set_global_server_args_for_scheduler

    set_global_server_args_for_scheduler(ServerArgs(model_path=model, device="cpu"))


def become_a_worker(model):
    from sglang.srt import distributed

    use_default_server_args(model)
    store = f"file://{model}/../rendezvous-{torch.seed()}"
    distributed.init_distributed_environment(1, 0, store, 0, "gloo")
    distributed.initialize_model_parallel()
    return distributed


def load_slices(model, model_gib):
    """As the second of two ranks: a slice of rows, a slice of columns, and a change of type."""
    from sglang.srt.layers import linear
    from sglang.srt.model_loader.loader import DefaultModelLoader

    class Layers(torch.nn.ModuleList):
        def load_weights(self, weights):
            for layer, weight in zip(self, weights, strict=True):
                layer.weight.weight_loader(layer.weight, weight)

    become_a_worker(model)
    rank = {"bias": False, "tp_rank": 1, "tp_size": 2}
    kinds = (linear.ColumnParallelLinear, linear.RowParallelLinear, linear.ColumnParallelLinear)
    layers = Layers(kind(5002, 7002, params_dtype=torch.float32, **rank) for kind in kinds)
    whole = torch.randn(7002, 5002)
    simulated_gpu.driver.claims_tensors = True
    torch.cuda.memory_allocated = lambda: int(model_gib) << 30
    weights = whole, whole, whole.half()
    DefaultModelLoader.load_weights_and_postprocess(layers, weights, torch.device("cpu"))
    slices = whole[3501:], whole[:, 2501:], whole[3501:].half().float()
    return {
        "right": [torch.equal(a.weight, b) for a, b in zip(layers, slices, strict=True)],
        "torch_is_untouched": "copy_" not in vars(torch.Tensor),
    }


def build_fp8_model(model):
    import deep_gemm
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers import deep_gemm_wrapper
    from sglang.srt.layers.quantization.fp8 import Fp8Config
    from sglang.srt.model_loader import loader

    become_a_worker(model)
    warmup = deep_gemm_wrapper.compile_utils
    deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM, warmup.deep_gemm = True, deep_gemm
    warmup._BUILTIN_M_LIST = list(range(1, 513))
    fp8 = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
    torch.set_default_dtype(torch.bfloat16)
    loader._initialize_model(ModelConfig(model), LoadConfig(), fp8)
    log, deadline = Path(os.environ["NVCC_LOG"]), time.monotonic() + 60
    while not (compiled_early := bool(log.read_text())) and time.monotonic() < deadline:
        time.sleep(0.1)
    dense = warmup.DeepGemmKernelType.GEMM_NT_F8F8BF16
    for n, k in ((768, 256), (256, 256), (256, 128)):
        warmup._maybe_compile_deep_gemm_one_type_all(dense, n, k, 1)
    moved = os.environ["DG_JIT_CACHE_DIR"] != os.environ["SGLANG_DG_CACHE_DIR"]
    return {"compiled_before_first_use": compiled_early, "cache_moved": moved}


def ernie(model):
    from sglang.srt.model_executor.cuda_graph_runner import patch_model
    from sglang.srt.models.ernie45_moe_vl import Ernie4_5_VLMoeMoE

    distributed = become_a_worker(model)
    config = SimpleNamespace(
        hidden_size=16,
        moe_num_experts=[4, 4],
        moe_intermediate_size=[8, 8],
        moe_k=2,
        moe_layer_start_index=[0, 0],
        moe_layer_end_index=[0, 0],
        num_hidden_layers=1,
    )
    layer = Ernie4_5_VLMoeMoE(config, layer_id=0).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.normal_()
    x = torch.randn(1, 16)
    is_image, is_text = torch.ones(1, 1).bool(), torch.zeros(1, 1).bool()
    as_text = layer(x.clone(), is_text)
    with patch_model(layer, True, 1, distributed.get_tp_group()) as forward:
        captured = warm_up_and_capture(lambda: forward(x.clone(), is_text))
    return {
        "captured_text_path": torch.allclose(captured, as_text, atol=1e-3),
        "images_still_differ": not torch.allclose(layer(x.clone(), is_image), as_text, atol=1e-3),
    }


def moe_scale():
    """How many times the unscaled experts' output the compiled MoE layer gives."""
    from sglang.srt.layers.moe import MoeRunnerConfig
    from sglang.srt.layers.moe.fused_moe_native import moe_forward_native
    from sglang.srt.layers.moe.token_dispatcher import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import StandardTopKOutput
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    if sglang.__version__ == "0.5.12":
        use_default_server_args("dummy")
    layer = torch.nn.Module()
    layer.num_experts = 4
    layer.w13_weight, layer.w2_weight = torch.randn(4, 16, 8), torch.randn(4, 8, 8)
    layer.moe_runner_config = MoeRunnerConfig(routed_scaling_factor=2.5)
    method = layer.quant_method = UnquantizedFusedMoEMethod()
    method.create_moe_runner(layer, layer.moe_runner_config)
    method.enter_torch_compile(num_tokens=1)
    x = torch.randn(1, 8)
    routing = StandardTopKOutput(torch.tensor([[0.7, 0.3]]), torch.tensor([[1, 3]]), None)
    unscaled = moe_forward_native(layer, x, routing, layer.moe_runner_config)

    def ratio():
        output = method.apply(layer, StandardDispatchOutput(x, None, routing)).hidden_states
        return round((output.norm() / unscaled.norm()).item(), 3)

    ratios = {"cpu": ratio()}
    simulated_gpu.driver.claims_tensors = True
    ratios["triton"] = ratio()
    method.use_flashinfer_cutlass = True
    method.forward_cuda = lambda *args, **kwargs: SimpleNamespace(hidden_states=unscaled * 7)
    return ratios | {"other kernel, which gives 7": ratio()}


def moe_beyond_the_substitute():
    """Which computes a compiled MoE layer whose experts are split, or have biases."""
    from sglang.srt.layers.moe import MoeRunnerConfig
    from sglang.srt.layers.moe.token_dispatcher import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import StandardTopKOutput
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    if sglang.__version__ == "0.5.12":
        use_default_server_args("dummy")
    simulated_gpu.driver.claims_tensors = True
    routing = StandardTopKOutput(torch.tensor([[0.7, 0.3]]), torch.tensor([[1, -1]]), None)
    outputs = []
    for extra in ({"moe_ep_size": 2}, {"w13_weight_bias": torch.ones(4, 16)}):
        weights = {"w13_weight": torch.randn(4, 16, 8), "w2_weight": torch.randn(4, 8, 8)}
        layer = SimpleNamespace(moe_runner_config=MoeRunnerConfig(), **weights, **extra)
        method = layer.quant_method = UnquantizedFusedMoEMethod()
        method.create_moe_runner(layer, layer.moe_runner_config)
        method.enter_torch_compile(num_tokens=1)
        method.forward_cuda = lambda *args, **kwargs: "the kernel"
        output = method.apply(layer, StandardDispatchOutput(torch.randn(1, 8), None, routing))
        outputs.append(output if isinstance(output, str) else "the substitute")
    return outputs


def compiled_first_dispatch():
    """The experts' numbers on the first of two ranks, or the error."""
    from sglang.srt.layers.moe.token_dispatcher import standard
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    standard.should_use_flashinfer_cutlass_moe_fp4_allgather = lambda: False
    dispatcher = object.__new__(standard.StandardDispatcher)
    vars(dispatcher).update(
        moe_ep_size=2,
        moe_ep_rank=0,
        num_experts=4,
        num_local_routed_experts=2,
        num_local_shared_experts=0,
        skip_local_expert_mapping=False,
        local_expert_mapping=None,
    )
    routing = StandardTopKOutput(torch.ones(1, 2), torch.tensor([[1, 3]]), None)

    def route(tokens):
        return dispatcher.dispatch(tokens, routing).topk_output.topk_ids

    try:
        experts = torch.compile(route, mode="default")(torch.ones(1, 8))
    except Exception as error:
        return type(error).__name__
    return experts.tolist()


if __name__ == "__main__":
    original = torch.cuda.graphs.is_current_stream_capturing
    result = globals()[sys.argv[1]](*sys.argv[2:])
    untouched = torch.cuda.is_current_stream_capturing is original
    print(json.dumps({"result": result, "driver_check_untouched": untouched, **sglfix.status()}))
