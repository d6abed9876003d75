"""SGLang finds its kernels compiled. The GPU and nvcc are stand-ins."""

import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from doctor_support import LIBCUDA
from fusion_support import flashinfer_of
from support import INSIDE, MAIN, cpu_evidence, last_json, off_and_on, run

from sglfix.fixes._shared.launch_command import launch_command
from sglfix.fixes.early_builds.plan import foresee, options_of
from tools import ROOT
from tools.environments import python_for
from tools.server import clean_environ

BUILDING = ROOT / "tests" / "building"
QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
NAMED = ("--model-path", "model", "--tp", "2")
UNFORESEEN = "sgl_kernel_jit_clamp_position_int32_t"


class Node:
    def __init__(self, release, home, toggle="auto"):
        self.home, python = home, Path(python_for(release))
        shutil.copytree(BUILDING / "bin", home / "cuda/bin")
        for folder in ("model", "cuda/lib64"):
            (home / folder).mkdir()
        for name in ("libcuda.so.1", "libcuda.so", "libcudart.so"):
            command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", home / "cuda/lib64" / name]
            subprocess.run(command, input=LIBCUDA, text=True, check=True)
        (home / "model/config.json").write_text(json.dumps(QWEN3))
        (home / "nvcc.log").touch()
        shutil.copy(BUILDING / "ask_for_kernels.py", home / "sglang")
        self.command = [python, home / "sglang", "serve"]
        folders = [ROOT, INSIDE, flashinfer_of(MAIN, python)]
        self.environ = {
            "HOME": str(home),
            "PATH": f"{python.parent}:{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "CUDA_HOME": str(home / "cuda"),
            "LD_LIBRARY_PATH": str(home / "cuda/lib64"),
            "STAND_IN_CUDA": "13000",
            "STAND_IN_GPUS": "2",
            "STAND_IN_SM": "90",
            "SGLANG_USE_CPU_ENGINE": "1",
            "SGLFIX_EARLY_BUILDS": toggle,
            "SGLFIX_EARLY_WORKERS": "off",
        }

    def start(self, *arguments):
        (self.home / "nvcc.log").write_text("")
        return run(*self.command, *arguments, cwd=self.home, **self.environ)

    def compiles(self, asker):
        lines = (self.home / "nvcc.log").read_text().splitlines()
        return [line for line in lines if line.startswith(asker)]


def actions(result):
    return last_json(result)["fixes"]["early-builds"]["actions"]


@pytest.mark.sglang
@off_and_on
@pytest.mark.parametrize("release", cpu_evidence("early-builds", "serial-builds"))
def test_the_server_compiles_only_what_was_not_foreseen(release, toggle, tmp_path):
    node = Node(release, tmp_path, toggle)
    result = node.start(*NAMED)
    assert (len(node.compiles("server")) == 1) == (toggle == "auto")
    if toggle == "auto":
        assert result.stderr.count("[sglfix] compil") == 2
        assert actions(result).keys() == {"kernels foreseen", f"not foreseen: {UNFORESEEN}"}


@pytest.mark.sglang
@pytest.mark.slow
def test_ranks_build_once_for_a_model_that_the_launcher_cannot_read(tmp_path):
    node = Node(MAIN, tmp_path)
    node.start("--config", "server.yaml")
    objects = [line.split()[-1] for line in node.compiles("builder")]
    assert len(objects) == len({*objects})
    assert len(node.compiles("server")) == 1


@pytest.mark.sglang
@pytest.mark.slow
def test_a_failed_build_is_left_to_sglang(tmp_path):
    node = Node(MAIN, tmp_path)
    (tmp_path / "fail").touch()
    assert node.start(*NAMED).stderr.count("for SGLang to compile") == 1


@pytest.mark.sglang
@pytest.mark.slow
def test_a_killed_start_leaves_no_process_or_lock_and_a_warm_one_starts_no_builder(tmp_path):
    node = Node(MAIN, tmp_path)
    (tmp_path / "hang").touch()
    environ = clean_environ(**node.environ)
    with subprocess.Popen([*node.command, *NAMED], cwd=tmp_path, env=environ) as server:
        while not node.compiles("builder") and server.poll() is None:
            time.sleep(0.1)
        family = psutil.Process(server.pid).children(recursive=True)
        server.kill()
    for process in psutil.wait_procs(family, timeout=5)[1]:
        with suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE
    (tmp_path / "hang").unlink()
    node.start(*NAMED)
    assert len(node.compiles("server")) == 1
    (note,) = tmp_path.glob(".cache/tvm-ffi/sglfix-early-builds/*")
    written = note.stat().st_mtime_ns
    assert "[sglfix] compil" not in node.start(*NAMED).stderr
    assert (note.stat().st_mtime_ns, node.compiles("")) == (written, [])


@pytest.mark.parametrize(
    ("arguments", "row_bytes"),
    [
        ("", 2048),
        ("--tp 16", 256),
        ("--tp 4 --dp 2 --enable-dp-attention", 1024),
        ("--kv-cache-dtype fp8_e4m3", 1024),
        ("--device cpu", None),
    ],
)
def test_the_kv_store_follows_the_arguments(arguments, row_bytes):
    command = launch_command(f"python -m sglang.launch_server --model m {arguments}".split())
    kernels = {each.name: each.arguments for each in foresee(QWEN3, options_of(command))}
    assert kernels.get("kvcache", {}).get("row_bytes") == row_bytes
