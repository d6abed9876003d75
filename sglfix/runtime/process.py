"""The fixes of one process that has imported SGLang."""

import os
from contextlib import suppress
from typing import Any

from sglfix import __version__
from sglfix.matrix.decide import decide_all
from sglfix.matrix.install import NoSGLangError, find_install
from sglfix.runtime.binding import Binding
from sglfix.runtime.descendants import join_server
from sglfix.runtime.messages import refuse, say
from sglfix.runtime.record import Record
from sglfix.settings import Settings


class Process:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._record: Record | None = None
        self._server_pid: int | None = None
        self._sglang: dict[str, str | None] | None = None
        install = None
        with suppress(NoSGLangError):
            install = find_install()
            self._sglang = {"version": install.version("sglang"), "path": str(install.package)}
        self._bindings = {
            name: Binding(name, decision, settings.strict, self._publish)
            for name, decision in decide_all(install, settings).items()
        }

    def start(self, after_sglang: bool) -> None:
        for name, binding in self._bindings.items():
            if self._settings.strict and binding.decision.gaps:
                refuse(f"{name}: {'; '.join(binding.decision.gaps)}")
        self._server_pid = join_server()
        if self._server_pid == os.getpid():
            say(self._summary())
        self._record = Record()
        os.register_at_fork(after_in_child=self._start_again_after_fork)
        # So wrappers nest in name order: deepgemm-guard's canary finds the warm-up's kernels.
        for binding in reversed(self._bindings.values()):
            binding.start(after_sglang)
        self._publish()

    def snapshot(self) -> dict[str, Any]:
        return {
            "pid": os.getpid(),
            "server_pid": self._server_pid,
            "enabled": self._settings.enabled,
            "sglfix": __version__,
            "sglang": self._sglang,
            "fixes": {name: binding.snapshot() for name, binding in self._bindings.items()},
        }

    def _summary(self) -> str:
        version = self._sglang and self._sglang["version"]
        fixes = [
            f"{name}: {binding.decision.state} ({binding.decision.reason})"
            for name, binding in self._bindings.items()
        ]
        return " | ".join([f"{__version__} on SGLang {version or '(unlabelled)'}", *fixes])

    def _publish(self) -> None:
        if self._record:
            self._record.write(self.snapshot())

    def _start_again_after_fork(self) -> None:
        self._record = Record()
        for binding in self._bindings.values():
            binding.actions.clear()
        self._publish()
