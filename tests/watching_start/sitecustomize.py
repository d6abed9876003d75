"""Journals how a real server starts: its workers' first state, and what came before them."""

import json
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from itertools import islice
from multiprocessing.process import BaseProcess
from pathlib import Path
from traceback import walk_stack

RWF_NOWAIT = 8
"""Portable builds of Python lack this constant."""
stock_start, stock_run, stock_sleep = BaseProcess.start, BaseProcess.run, time.sleep


def note(event, **facts):
    with Path(os.environ["START_JOURNAL"]).open("a") as journal:
        journal.write(json.dumps({"event": event, "pid": os.getpid(), **facts}) + "\n")


def is_in_page_cache(path):
    with path.open("rb") as file, suppress(BlockingIOError):
        last = path.stat().st_size - 1
        return bool(os.preadv(file.fileno(), [bytearray(1)], last, RWF_NOWAIT))
    return False


def start(self):
    import psutil

    children = {each.pid for each in psutil.Process().children()}
    weights = is_in_page_cache(Path(os.environ["WATCHED_WEIGHTS"]))
    if late := os.environ.get("SET_LATE"):
        os.environ[late] = "1"
    stock_start(self)
    note("start", worker=self.pid, was_running=self.pid in children, weights_are_read=weights)


def run(self):
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    limits = [name for name in dir(resource) if name.startswith("RLIMIT_")]
    descriptors = [each for each in Path("/proc/self/fd").iterdir() if each.exists()]
    state = {
        "limits": {name: resource.getrlimit(getattr(resource, name)) for name in limits},
        "kernel": {key: status[key] for key in ("SigBlk", "SigIgn", "Cpus_allowed", "Umask")},
        "interrupt": repr(signal.getsignal(signal.SIGINT)),
        "descriptors": sorted(str(each.readlink()).partition(":")[0][:6] for each in descriptors),
        "main": sys.modules["__main__"].__file__,
        "path": sys.path[1:],
        "group_leader_is_parent": os.getpgrp() == os.getppid(),
    }
    name = self._target.__name__
    note("run", entry=name, parent=os.getppid(), environ=dict(os.environ), state=state)
    stock_run(self)


def sleep(seconds):
    callers = [frame.f_code.co_name for frame, _ in islice(walk_stack(sys._getframe()), 3)]
    if any(each.endswith("_warmup") for each in callers):
        note("warm-up sleep", seconds=seconds)
    stock_sleep(seconds)


def note_models(event, arguments):
    if event == "exec" and "/sglang/srt/models/" in (
        file := getattr(arguments[0], "co_filename", "")
    ):
        note("model file", name=Path(file).stem)


BaseProcess.start, BaseProcess.run, time.sleep = start, run, sleep
sys.addaudithook(note_models)
if "-m" in sys.orig_argv:  # As a shell starts `python -m sglang.launch_server &`.
    signal.signal(signal.SIGQUIT, signal.SIG_IGN)
