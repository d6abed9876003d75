"""An interpreter that imports SGLang before it has a job, and then becomes that worker.

If it cannot end up as a new interpreter would, it replaces itself with one.
"""

import base64
import ctypes
import fcntl
import importlib
import os
import pickle
import resource
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing import process, spawn
from pathlib import Path
from typing import NoReturn

from sglfix.fixes._shared.frozen_imports import freeze_imports
from sglfix.fixes.early_workers import environment
from sglfix.fixes.early_workers.hiring import start_schedulers
from sglfix.fixes.early_workers.job import (
    RESERVED_DESCRIPTORS,
    Briefing,
    Job,
    ignored_signals,
    receive,
)
from sglfix.fixes.early_workers.roles import MODULES
from sglfix.host.die_with_parent import outlive_parent
from sglfix.host.environment import set_variable
from sglfix.matrix.definitions import find_definition
from sglfix.messages import say

_PATIENCE_S = 600
_ATTRIBUTE_BYTES = 256


def main() -> None:
    try:
        program = _prepare(int(sys.argv[1]), pickle.loads(base64.b64decode(sys.argv[2])))
    except KeyboardInterrupt:  # The launcher has it too.
        os._exit(1)
    exec(program, {"__name__": "__main__"})


def _prepare(descriptor: int, briefing: Briefing) -> str:
    """Returns the program that multiprocessing wants to run."""
    channel = socket.socket(fileno=_moved_up(descriptor))
    reserved, ignored = _reserve_descriptors(), ignored_signals()
    start_schedulers(briefing, os.environ)
    first, before = next(iter(os.environ)), dict(os.environ)
    problem, read = "", set[str]()
    try:
        before |= _set_foreseen_variables(briefing)
        with environment.watching_reads() as read:
            _import(briefing)
    except (Exception, SystemExit) as error:
        problem = f"importing it early raised {type(error).__name__}"
    channel.settimeout(_PATIENCE_S)
    received = None
    with suppress(OSError, EOFError):
        received = receive(channel)
    if not received:
        os._exit(0)
    job, descriptors = received
    outlive_parent()
    _take_descriptors(job, descriptors, reserved)
    _take_signals(job, ignored)
    problem = _take_limits(job) or problem or _taken(job, reserved)
    changes = environment.late_changes(before, os.environ, job.environ)
    if late := environment.too_late(changes, read, first):
        problem = problem or f"the launcher has since set {', '.join(late)}"
    if problem:
        _start_afresh(job, problem)
    for name, value in changes.items():
        os.environ.pop(name) if value is None else set_variable(name, value)
    sys.argv = ["-c", job.command[-1]]
    return job.command[-2]


def _set_foreseen_variables(briefing: Briefing) -> dict[str, str]:
    values: dict[str, str] = {}
    for path, name in briefing.environment_setters:
        if function := find_definition(Path(path).read_text("utf-8-sig"), name):
            values |= environment.constants_set_by(function, os.environ)
    for name, value in values.items():
        set_variable(name, value)
    return values


def _import(briefing: Briefing) -> None:
    """In a worker's order: the main module, then the module of its function."""
    vars(process.current_process())["_inheriting"] = True
    spawn.prepare(briefing.preparation)
    importlib.import_module(MODULES[briefing.post.role])
    freeze_imports()


def _moved_up(descriptor: int) -> int:
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, RESERVED_DESCRIPTORS)
    os.close(descriptor)
    return moved


def _reserve_descriptors() -> set[int]:
    reserved = set()
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) < RESERVED_DESCRIPTORS:
        reserved.add(descriptor)
    os.close(descriptor)
    return reserved


def _take_descriptors(job: Job, received: list[int], reserved: set[int]) -> None:
    for number, descriptor in zip(job.descriptors, list(map(_moved_up, received)), strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    for number in reserved - {*job.descriptors}:
        os.close(number)


def _taken(job: Job, reserved: set[int]) -> str:
    return "a descriptor was in use" if {*job.descriptors} - {0, 1, 2} - reserved else ""


def _take_signals(job: Job, ignored_at_first: set[int]) -> None:
    """A shell starts a background job with SIGQUIT ignored, and the launcher then handles it."""
    for number in ignored_at_first ^ job.ignored_signals:
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        if signal.getsignal(number) in (default, signal.SIG_IGN):  # Not an import's own handler.
            signal.signal(number, signal.SIG_IGN if number in job.ignored_signals else default)


def _take_limits(job: Job) -> str:
    stack_before, _ = resource.getrlimit(resource.RLIMIT_STACK)
    for kind, limit in job.limits.items():
        resource.setrlimit(kind, limit)
    if (stack := job.limits[resource.RLIMIT_STACK][0]) == stack_before:
        return ""
    # The C library reads that limit only at the start, for the stacks of new threads.
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(_ATTRIBUTE_BYTES)
    has_failed = (
        stack == resource.RLIM_INFINITY
        or libc.pthread_attr_init(attributes)
        or libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(stack))
        or libc.pthread_setattr_default_np(attributes)
    )
    return "its stack limit has changed" if has_failed else ""


def _start_afresh(job: Job, problem: str) -> NoReturn:
    say(f"process {os.getpid()} imports SGLang again, as stock would, since {problem}.")
    for number in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with suppress(OSError):
            os.set_inheritable(number, number in job.descriptors)
    os.execve(job.command[0], job.command, job.environ)
