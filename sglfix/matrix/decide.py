"""The decision for one fix on one install, shared by the runtime and by `sglfix doctor`."""

import re
from dataclasses import dataclass, field
from typing import Literal, get_args

from sglfix.matrix.catalog import Fix, Target, load_catalog
from sglfix.matrix.install import CLEAN, NOT_IN_MODULE, UNREADABLE, Install
from sglfix.settings import ENABLE, Settings, toggle_variable

State = Literal["apply", "not-needed", "unverified", "unsupported", "off"]
Verdict = Literal["affected", "fixed", "harmless", "reviewed"]


@dataclass(frozen=True)
class Evidence:
    grade: Literal["gpu", "cpu", "source"]
    release: str | None = None
    """Where it ran: a release whose targets are the same as this install's."""


@dataclass(frozen=True)
class Decision:
    state: State
    reason: str
    targets: dict[str, str] = field(default_factory=dict)
    """What to bind: each target's name, and its `module:qualname` on this install."""
    defects: list[str] = field(default_factory=list)
    """The targets that are at fault. The others are hooks that their remedies use."""
    evidence: dict[str, Evidence] = field(default_factory=dict)
    """How each defect's remedy is known to work. Empty unless the matrix vouches for it."""
    gaps: list[str] = field(default_factory=list)
    """Why something that is or may be needed will not be bound."""


def unsupported(reason: str) -> Decision:
    return Decision("unsupported", reason, gaps=[reason])


def decide_all(install: Install | None, settings: Settings) -> dict[str, Decision]:
    def decision(name: str, fix: Fix) -> Decision:
        toggle = settings.toggles[name]
        if not settings.enabled or toggle == "off":
            variable = toggle_variable(name) if settings.enabled else ENABLE
            return Decision("off", f"turned off by {variable}")
        if install is None:
            return unsupported("SGLang is not installed")
        return decide(fix, install, forced=toggle == "on")

    return {name: decision(name, fix) for name, fix in load_catalog().items()}


def decide(fix: Fix, install: Install, forced: bool = False) -> Decision:
    survey = Survey(fix, install)
    suspects = [name for name in fix["defects"] if survey.may_have(name)]
    if suspects:
        return _decide_on_defects(survey, suspects)
    if not survey.shapes:
        return unsupported("none of the modules that it reads is there")
    if forced:
        return _force(survey)
    fixed = [name for name in fix["defects"] if survey.is_listed(name, "fixed")]
    if fixed:
        return Decision("not-needed", f"fixed upstream: {', '.join(fixed)}")
    return Decision("not-needed", "this SGLang does not have the code at fault")


def best_evidence(defect: Target, releases: list[str]) -> Evidence:
    """The strongest evidence for a defect's remedy on any of these releases."""
    runs = [Evidence("gpu", release) for release in defect.get("gpu", [])]
    runs += [Evidence("cpu", release) for release in defect.get("cpu", [])]
    return next((run for run in runs if run.release in releases), Evidence("source"))


class Survey:
    """An install's code for one fix, laid beside the release that it most resembles."""

    def __init__(self, fix: Fix, install: Install) -> None:
        self.fix, self.install = fix, install
        self.targets = {**fix["defects"], **fix["hooks"]}
        results = {
            name: found for name, target in self.targets.items() if (found := install.find(target))
        }
        self.shapes = {name: found.shape for name, found in results.items()}
        self.found = {name: each for name, each in results.items() if each.shape != NOT_IN_MODULE}
        # A target may be absent by right. It counts as missing if a nearest release has it.
        distances = [self._distance(variant["shapes"]) for variant in fix["variants"]]
        self.missing: set[str] = set()
        self.releases: list[str] = []
        for variant, distance in zip(fix["variants"], distances, strict=True):
            if variant["shapes"] == self.shapes:
                self.releases = variant["releases"]
            if distance == min(distances):
                self.missing |= self._missing_from(variant["shapes"])

    def _distance(self, shapes: dict[str, str]) -> tuple[int, int]:
        """Shared code counts first, or a module that moved would pass for an old release."""
        shared = sum(shapes.get(name) == shape for name, shape in self.shapes.items())
        return -shared, sum(shapes.get(name) != self.shapes.get(name) for name in self.targets)

    def _missing_from(self, expected: dict[str, str]) -> set[str]:
        return {
            name
            for name, shape in expected.items()
            if shape not in (NOT_IN_MODULE, self.shapes.get(name))
            and (name not in self.found or self.shapes[name] == CLEAN)
        }

    def has_marker(self, name: str) -> bool:
        return name in self.found and self.shapes[name] != CLEAN

    def is_listed(self, name: str, verdict: Verdict) -> bool:
        return self.shapes.get(name) in self.targets[name].get(verdict, [])

    def may_have(self, defect: str) -> bool:
        library = self.targets[defect].get("library")
        if library and not self.install.has(library):
            return False
        is_cleared = self.is_listed(defect, "fixed") or self.is_listed(defect, "harmless")
        return defect in self.missing or (self.has_marker(defect) and not is_cleared)

    def with_hooks(self, defect: str) -> list[str]:
        return [defect, *self.targets[defect].get("uses", [])]

    def unreviewed(self, defect: str) -> list[str]:
        return [
            name
            for name in self.with_hooks(defect)
            if self.has_marker(name)
            and not any(self.is_listed(name, verdict) for verdict in get_args(Verdict))
        ]

    def obstacle(self, defect: str) -> str | None:
        """The structural check that rules out this defect's remedy, if any does."""
        for name in self.with_hooks(defect):
            if name in self.missing:
                return f"the code of {name} has moved or gone"
            if found := self.found.get(name):
                module, function = found.location.split(":")
                if found.shape == UNREADABLE:
                    return f"{module} cannot be read as Python"
                if found.lacks:
                    return f"{function} does not use {', '.join(found.lacks)}"
        return self.torch_obstacle()

    def torch_obstacle(self) -> str | None:
        oldest = self.fix["min_torch"]
        version = self.install.version("torch") if oldest else None
        if version and [int(number) for number in re.findall(r"\d+", version)[:2]] < oldest:
            return f"torch {version} is older than {'.'.join(map(str, oldest))}"
        return None

    def locations(self, defects: list[str]) -> dict[str, str]:
        names = [name for defect in defects for name in self.with_hooks(defect)]
        in_sglang = {name: self.found[name].location for name in names if name in self.found}
        return self.fix["opaque_hooks"] | in_sglang


def _decide_on_defects(survey: Survey, suspects: list[str]) -> Decision:
    obstacles = {name: survey.obstacle(name) for name in suspects}
    gaps = [f"cannot fix {name}: {obstacle}" for name, obstacle in obstacles.items() if obstacle]
    defects = [name for name in suspects if not obstacles[name]]
    if not defects:
        return unsupported("; ".join(gaps))
    reasons = [f"fixes {', '.join(defects)}", *gaps]
    unreviewed = {
        survey.found[name].location.split(":")[1]
        for defect in defects
        for name in survey.unreviewed(defect)
    }
    if unreviewed:
        reasons.append(f"no reviewed release has this {', '.join(sorted(unreviewed))}")
    targets = survey.locations(defects)
    if len(reasons) > 1:
        return Decision("unverified", "; ".join(reasons), targets, defects, gaps=gaps)
    evidence = {name: best_evidence(survey.targets[name], survey.releases) for name in defects}
    return Decision("apply", reasons[0], targets, defects, evidence)


def _force(survey: Survey) -> Decision:
    defects = [
        name
        for name in survey.fix["defects"]
        if survey.is_listed(name, "fixed") and not survey.obstacle(name)
    ]
    targets = survey.locations(defects)
    if obstacle := survey.torch_obstacle() or (not targets and "its targets are missing"):
        return unsupported(f"forced on, but {obstacle}")
    state: State = "apply" if survey.releases else "unverified"
    return Decision(state, "forced on, although this SGLang does not need it", targets, defects)
