"""Starts an SGLang engine for each case in argv, up to the built model, and prints its kernels.

SGLang is imported once, and each engine and worker is a fork.
"""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import sglang
import torch
from sglang.srt.distributed.device_communicators import pynccl
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.model_loader import loader
from sglang.srt.models import registry  # noqa: F401  # Slow, so the forks share it.
from sglang.srt.utils import common

import sglfix
from sglfix.fixes.deepgemm_guard import canary

build_model = loader._initialize_model
multiprocessing.set_start_method = lambda *args, **kwargs: None
pynccl.PyNcclCommunicator = lambda *args, **kwargs: None  # Ranks talk over gloo.


def plug_in(capability):
    torch.cuda.get_device_capability = lambda *args: tuple(capability)
    probes = sys.modules.get("sglang.srt.utils.device", common)
    probes.is_cuda = lambda: True
    for value in vars(probes).values():
        if "lru_cache" in type(value).__name__:
            value.cache_clear()
    fp8_utils.is_flashinfer_available = lambda: True
    deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0 = capability[0] == 10


def describe(model):
    methods = [getattr(layer, "quant_method", None) for layer in model.modules()]
    kernels = {getattr(method, "w8a8_block_fp8_linear", None) for method in methods} - {None}
    return {
        "kernels": sorted({kernel.__name__.split("_")[0] for kernel in kernels}),
        "has_weights": all(parameter.numel() for parameter in model.parameters()),
        "packs_scales": deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0,
        "headers": getattr(getattr(sys.modules.get("deep_gemm"), "_C", None), "root", None),
        "actions": sglfix.status()["fixes"]["deepgemm-guard"]["actions"],
    }


def start(case, folder):
    def build_and_report(*args, **kwargs):
        rank = torch.distributed.get_rank()
        os.environ.update(case["ranks"][rank])
        plug_in(case.get("capability", (9, 0)))
        try:
            outcome = describe(build_model(*args, **kwargs))
        except RuntimeError as error:
            outcome = {"error": str(error)}
        (folder / f"{rank}.part").write_text(json.dumps(outcome))
        (folder / f"{rank}.part").rename(folder / str(rank))
        signal.pause()

    os.setsid()
    for stream in (1, 2):
        os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    loader._initialize_model = build_and_report
    canary.SECONDS_A_SHAPE = case.get("seconds", canary.SECONDS_A_SHAPE)
    Engine(
        model_path=case["model"],
        tp_size=len(case["ranks"]),
        device="cpu",
        load_format="dummy",
        skip_tokenizer_init=True,
        attention_backend="torch_native",
        grammar_backend="none",
        disable_custom_all_reduce=True,
        **case.get("arguments", {}),
    )


def run_case(case, folder):
    engine = multiprocessing.Process(target=start, args=(case, folder))
    engine.start()
    reports = [folder / str(rank) for rank in range(len(case["ranks"]))]
    while not all(map(Path.exists, reports)):
        assert engine.is_alive(), (sglang.__version__, (folder / "log").read_text()[-1500:])
        time.sleep(0.1)
    os.killpg(engine.pid, signal.SIGKILL)
    said = [line for line in (folder / "log").read_text().splitlines() if "[sglfix]" in line]
    return {"ranks": [json.loads(report.read_text()) for report in reports], "said": said}


cases = json.loads(sys.argv[1])
print(json.dumps({name: run_case(each, Path(tempfile.mkdtemp())) for name, each in cases.items()}))
