"""What an entry of the catalogue holds."""

import re
from dataclasses import dataclass
from typing import Literal

from sglfix.failures.spellings import spell


@dataclass(frozen=True)
class Signature:
    """Regular expressions, of which all must agree."""

    message: str
    """Found in the error's own text."""
    near: str = ""
    """Found in its traceback."""
    after: str = ""
    """Found in the errors and warnings that came before it in this start."""
    unless: str | None = None
    """Not found in its traceback."""
    phase: str = ""
    """Matches the name of the phase that the server was in."""

    def matches(self, message: str, traceback: str, before: str, phase: str) -> bool:
        return bool(
            re.search(self.message, message)
            and re.search(self.near, traceback)
            and re.search(self.after, before)
            and not (self.unless and re.search(self.unless, traceback))
            and re.match(self.phase, phase)
        )


@dataclass(frozen=True)
class Failure:
    name: str
    signatures: tuple[Signature, ...]
    cause: str
    steps: tuple[str, ...]
    """The remedy's sentences. `{name}` stands for an entry of `SPELLINGS`."""
    fix: str | None = None
    upstream: str = ""
    """Where it was reported. Empty for a failure that is nobody's bug."""
    role: Literal["cause", "lasting", "survivable", "effect"] = "cause"
    """A lasting one counts although the server runs on. The last two yield to any other cause."""

    def remedy(self, release: str | None) -> str:
        return " ".join(filter(None, (spell(step, release) for step in self.steps)))
