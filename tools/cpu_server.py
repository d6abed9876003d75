"""A real SGLang server on the CPU, with a real tokenizer and a model that costs next to nothing."""

import os
import shutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from huggingface_hub import constants, hf_hub_download
from packaging.version import Version

from tools.environments import nearest_environment, python_for
from tools.models import checkpoint
from tools.releases import CACHE, only_writer_of, source_of
from tools.server import FIXED, Server

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_ENVIRON = {"SGLANG_USE_CPU_ENGINE": "1"}
RANKS_OVER_GLOO = {
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
    "SGLANG_NCCL_SO_PATH": "/nonexistent",
    "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",
}
"""Lets two ranks run on the CPU."""
ADMIN_KEY = "admin-key"
_MODEL_FILES = ("config.json", "generation_config.json", "model.safetensors")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
CPU_ARGUMENTS = (
    "--device=cpu",
    "--attention-backend=torch_native",
    "--sampling-backend=pytorch",
    "--max-total-tokens=2048",
    "--sleep-on-idle",
)
# The hub's client raises OverflowError for a timeout of weeks, which stands for "none".
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 3600)


@cache
def real_model() -> str:
    """File by file, since not every mirror of the hub lists a model's files."""
    paths = [Path(hf_hub_download(REAL_MODEL, file)) for file in _MODEL_FILES + _TOKENIZER_FILES]
    return str(paths[0].parent)


def chat_model(name: str = "tiny-chat", seed: int = 0) -> Path:
    """Random weights, with the real model's tokenizer and chat template. Do not write into it."""
    folder = CACHE / "models" / f"{name}-{seed}"
    with only_writer_of(folder):
        if not (folder / "tokenizer_config.json").exists():
            checkpoint(name, folder.parent, seed, python_for("0.5.12"))
            add_tokenizer(folder)
    return folder


def add_tokenizer(folder: Path) -> Path:
    for file in _TOKENIZER_FILES:
        shutil.copyfile(hf_hub_download(REAL_MODEL, file), folder / file)
    return folder


def cpu_server(
    release: str, folder: Path, *arguments: str, launcher: Sequence[str] = FIXED, **environ: str
) -> Server:
    """Starts it with the default scheduler. A later argument overrides an earlier one."""
    base = nearest_environment(release)
    defaults = dict(CPU_ENVIRON)
    if base != release:
        defaults["PYTHONPATH"] = os.fspath(source_of(release))
        defaults["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = "python"
    needs_key = Version(release) >= Version("1")
    key = [f"--admin-api-key={ADMIN_KEY}"] if needs_key else []
    command = [*launcher, f"--model-path={chat_model()}", *CPU_ARGUMENTS, *key, *arguments]
    server = Server([python_for(base), *command], folder / "server.log", **defaults | environ)
    if needs_key:
        server.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
    return server
