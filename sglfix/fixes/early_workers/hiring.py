"""The launcher's side: starts spares, and gives each the job of a worker that SGLang starts."""

import base64
import os
import pickle
import resource
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from sglfix.fixes._shared.launch_command import launch_command
from sglfix.fixes.early_workers.job import (
    RESERVED_DESCRIPTORS,
    Briefing,
    Job,
    ignored_signals,
    send,
)
from sglfix.fixes.early_workers.roles import Post, Role, posts_for, role_of
from sglfix.host.die_with_parent import dying_with_parent
from sglfix.host.environment import SERVER_PID
from sglfix.matrix.install import Install, module_path
from sglfix.patching.site import Function, Site

_PROGRAM = f"from {__package__}.spare import main; main()"
_WORKER_MARK = "--multiprocessing-fork"
_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
# SGLang starts its workers in a row, so a spare that is left after this pause is not needed.
_LAST_CALL_S = 5


class _Spare(NamedTuple):
    role: Role
    process: "subprocess.Popen[bytes]"
    channel: socket.socket
    inheritance: object


_spares: list[_Spare] = []
_hired: list[_Spare] = []
_lock = threading.Lock()
_last_call: threading.Timer | None = None
_role: ContextVar[Role | None] = ContextVar("role", default=None)


def before_import(install: Install, targets: Mapping[str, str]) -> None:
    if not (command := launch_command()):
        return
    places = [targets.get(name, "") for name in ("serial-imports", "torch-variables")]
    setters = [
        (str(module_path(install.package, module)), name)
        for module, name in (each.split(":") for each in places if each)
    ]
    preparation = {"sys_path": sys.path, "sys_argv": sys.argv, "start_method": "spawn"}
    if command.script:
        preparation["init_main_from_path"] = os.path.abspath(command.script)  # noqa: PTH100
    else:
        preparation["init_main_from_name"] = "sglang.launch_server"
    environ = os.environ | {SERVER_PID: str(os.getpid())}
    for post in posts_for(command, "init-pipe" in targets):
        start_spare(Briefing(post, preparation, setters), environ)


def start_spare(briefing: Briefing, environ: Mapping[str, str]) -> None:
    ours, theirs = socket.socketpair()
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    words = str(theirs.fileno()), base64.b64encode(pickle.dumps(briefing)).decode()
    with theirs:
        command = dying_with_parent(sys.executable, *options, "-c", _PROGRAM, *words)
        process = subprocess.Popen(command, env=environ, pass_fds=[theirs.fileno()])
    _spares.append(_Spare(briefing.post.role, process, ours, _inheritance()))


def start_schedulers(briefing: Briefing, environ: Mapping[str, str]) -> None:
    for _ in range(briefing.post.schedulers):
        start_spare(briefing._replace(post=Post("scheduler")), environ)


def note_role(site: Site) -> None:
    def wrap(launch: Function) -> Function:
        def launch_in_role(self: Any, process_obj: Any, *args: Any, **kwargs: Any) -> Any:
            token = _role.set(role_of(getattr(process_obj, "_target", None)))
            try:
                return launch(self, process_obj, *args, **kwargs)
            finally:
                _role.reset(token)

        return launch_in_role

    site.wrap(wrap)


def hand_over(site: Site) -> None:
    def wrap(spawn: Function) -> Function:
        def hire_or_spawn(path: Any, args: Any, passfds: Any, *more: Any, **kwargs: Any) -> Any:
            if _spares and args[-1] == _WORKER_MARK and (pid := _hire(path, args, passfds)):
                site.acted("workers started early")
                return pid
            return spawn(path, args, passfds, *more, **kwargs)

        return hire_or_spawn

    site.wrap(wrap)


def _hire(path: str | bytes, command: Sequence[str | bytes], passed: Sequence[int]) -> int | None:
    global _last_call
    with _lock:
        if _last_call:
            _last_call.cancel()
        spare = next((each for each in _spares if each.role == _role.get()), None)
        if spare:
            _spares.remove(spare)
        if _spares:
            _last_call = threading.Timer(_LAST_CALL_S, _dismiss_the_rest)
            _last_call.daemon = True
            _last_call.start()
    if not spare:
        return None
    limits = {each: resource.getrlimit(each) for each in _LIMITS}
    words = list(map(os.fsdecode, command))
    job = Job(words, dict(os.environ), limits, [0, 1, 2, *passed], ignored_signals())
    # For a NUMA binding, SGLang starts a script of numactl's in place of Python.
    is_plain = os.fsdecode(path) == sys.executable and spare.inheritance == _inheritance()
    if is_plain and max(job.descriptors) < RESERVED_DESCRIPTORS:
        with suppress(OSError):  # It has died.
            send(spare.channel, job)
            # multiprocessing collects its exit status. A dropped Popen would take that first.
            _hired.append(spare)
            return spare.process.pid
    _dismiss(spare)
    return None


def _inheritance() -> object:
    """What a child takes from its parent, beside what a job holds."""
    return os.getcwd(), os.sched_getaffinity(0), os.getuid(), os.nice(0)  # noqa: PTH109


def _dismiss_the_rest() -> None:
    with _lock:
        while _spares:
            _dismiss(_spares.pop())


def _dismiss(spare: _Spare) -> None:
    spare.process.kill()
    spare.process.wait()
    spare.channel.close()


os.register_at_fork(after_in_child=_spares.clear)
