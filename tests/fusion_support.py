"""Runs a release of SGLang beside the FlashInfer that it pins, on simulated peer GPUs."""

import importlib.metadata
import os
import re

from support import SimulatedGpu

from tools import ROOT
from tools.environments import run_uv
from tools.releases import CACHE, only_writer_of, source_of

PEERS = ROOT / "tests" / "fusion"
GLOO_ONLY = {
    "SGLANG_NCCL_SO_PATH": os.devnull,
    "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",  # A kill would leave its shared memory behind.
}
# What `import flashinfer.comm` needs beyond SGLang's own requirements.
_IMPORTED = "cuda-tile==1.9.0"


def flashinfer_of(release, python):
    (sglang,) = importlib.metadata.distributions(name="sglang", path=[str(source_of(release))])
    version = re.search(r"flashinfer_python\S*==([\w.]+)", " ".join(sglang.requires))[1]
    folder = CACHE / "flashinfer" / version
    with only_writer_of(folder):
        if not (folder / "finished").exists():
            options = ("--python", python, "--no-deps", "--target", folder)
            run_uv("pip", "install", *options, f"flashinfer-python=={version}", _IMPORTED)
            (folder / "finished").touch()
    return folder


def simulated_peers(release, folder, toggle, with_flashinfer=True, **environ):
    gpu = SimulatedGpu(release, folder, SGLFIX_ENABLE="1", SGLFIX_FUSION_PROBE=toggle, **environ)
    folders = [PEERS, gpu.environ["PYTHONPATH"]]
    if with_flashinfer:
        folders.append(flashinfer_of(release, gpu.python))
    gpu.environ |= {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "FLASHINFER_WORKSPACE_BASE": str(folder),
        **GLOO_ONLY,
        "OMP_NUM_THREADS": "1",
    }
    return gpu


def notices(log, text):
    return [line for line in log.splitlines() if line.startswith("[sglfix]") and text in line]
