"""Binds one fix, target by target as SGLang's modules load: all of them, or none."""

import importlib
import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import wrapt

from sglfix.fixes.site import Patch
from sglfix.matrix.decide import Decision
from sglfix.runtime.edits import Edit, TargetSite
from sglfix.runtime.messages import refuse, say


class Binding:
    def __init__(
        self, name: str, decision: Decision, strict: bool, on_change: Callable[[], None]
    ) -> None:
        self.decision = decision
        self.actions: Counter[str] = Counter()
        self._name, self._strict, self._on_change = name, strict, on_change
        self._edits: dict[str, list[Edit]] = {}
        self._preloaded: set[str] = set()
        self._late: set[str] = set()
        self._error: str | None = None

    def start(self, after_sglang: bool) -> None:
        for target in self.decision.targets:
            module_name = self._module_name(target)
            # torch is nearly always loaded first, and nobody has used its hooks by then.
            if module_name in sys.modules and module_name.startswith("sglang."):
                self._preloaded.add(target)
                # What `import sglang` itself loads has aliases, but only within SGLang.
                if after_sglang:
                    self._late.add(target)
            wrapt.register_post_import_hook(partial(self._bind, target), module_name)

    def snapshot(self) -> dict[str, Any]:
        targets = {target: self._target_state(target) for target in self.decision.targets}
        return {
            "state": self.decision.state,
            "reason": self.decision.reason,
            "binding": self._overall_state(set(targets.values())),
            "targets": targets,
            "error": self._error,
            "acted": self.actions.total(),
            "actions": dict(self.actions),
        }

    def _bind(self, target: str, module: ModuleType) -> None:
        if self._error:
            return
        location = self.decision.targets[target]
        edits = self._edits[target] = []
        try:
            if patch := self._patches().get(target):
                patch(
                    TargetSite(
                        module,
                        location,
                        target in self._preloaded,
                        edits,
                        self._count,
                        self._loaded,
                    )
                )
        except Exception as error:
            self._fail(f"{location}: {type(error).__name__}: {error}")
        self._on_change()

    def _fail(self, error: str) -> None:
        self._error = error
        for edits in reversed(self._edits.values()):
            for edit in reversed(edits):
                edit.undo()
        problem = f"{self._name} failed to bind in process {os.getpid()} ({error})"
        if self._strict:
            refuse(problem)
        say(f"{problem}. SGLang runs without this fix.")

    def _patches(self) -> dict[str, Patch]:
        fix = importlib.import_module(f"sglfix.fixes.{self._name.replace('-', '_')}")
        patches: dict[str, Patch] = fix.PATCHES
        return patches

    def _count(self, action: str) -> None:
        self.actions[action] += 1
        self._on_change()

    def _module_name(self, target: str) -> str:
        return self.decision.targets[target].split(":")[0]

    def _loaded(self, target: str) -> ModuleType | None:
        if target not in self.decision.targets:
            return None
        return sys.modules.get(self._module_name(target))

    def _target_state(self, target: str) -> str:
        if self._error:
            return "unbound"
        if target not in self._edits:
            return "waiting"
        if not all(edit.is_live() for edit in self._edits[target]):
            return "replaced"
        return "late" if target in self._late else "bound"

    def _overall_state(self, target_states: set[str]) -> str:
        if self._error:
            return "failed"
        if "replaced" in target_states:
            return "replaced"
        # With only hooks bound, the code at fault has not been imported yet.
        if not self._edits.keys() & set(self.decision.defects or self.decision.targets):
            return "waiting" if target_states else "none"
        return "late" if "late" in target_states else "bound"
