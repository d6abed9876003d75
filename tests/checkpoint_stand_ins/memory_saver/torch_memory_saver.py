"""Stands in for the CUDA library behind `--enable-memory-saver`, and is as unforgiving."""

import contextlib
import os
import time
from pathlib import Path

import torch


class _Saver:
    enabled = True

    def region(self, **options):
        return contextlib.nullcontext()

    def disable(self):
        return contextlib.nullcontext()

    def pause(self, tag):
        self._mark(tag).touch(exist_ok=False)

    def resume(self, tag):
        self._mark(tag).unlink()

    def _mark(self, tag):
        assert tag == "kv_cache", "weights do not come back by themselves"
        folder = Path(os.environ["STAND_IN_GPU"])
        gate = folder / "memory-saver-gate"
        if gate.exists():  # A test wants to act in the middle of this call.
            gate.write_text("reached")
            while gate.exists():
                time.sleep(0.01)
        return folder / f"released-{os.getpid()}"


torch_memory_saver = _Saver()
configure_subprocess = contextlib.nullcontext
# After a release SGLang waits for the GPU, even on a CPU.
torch.cuda.synchronize = lambda device=None: None
