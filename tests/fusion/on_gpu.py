"""One of two ranks that share a real GPU without multicast. Prints its outcome as JSON."""

import importlib
import json
import sys

import torch

import sglfix

rank, folder = int(sys.argv[1]), sys.argv[2]
layer = importlib.import_module("layer")  # SGLang, after sglfix.
torch.cuda.set_device(0)
layer.join(layer.Scenario(), rank, folder)
outcome = {
    "eager": layer.result_of(layer.Scenario(addition=True), rank, "cuda"),
    "compiled": layer.result_of(layer.Scenario(compiler="aot_eager"), rank, "cuda"),
    "off": sys.modules[
        "sglang.srt.layers.flashinfer_comm_fusion"
    ]._flashinfer_allreduce_unavailable,
    "fix": sglfix.status()["fixes"]["fusion-probe"],
}
print(json.dumps(outcome), flush=True)
torch.distributed.barrier()
