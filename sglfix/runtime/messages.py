"""Messages to the operator. SGLang resets the logging setup, so these go straight to stderr."""

import sys
from typing import NoReturn


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(message: str) -> None:
    # One write, so that lines from several ranks do not interleave.
    print(f"[sglfix] {printable(message)}\n", end="", file=sys.stderr, flush=True)


def stop(message: str) -> NoReturn:
    say(message)
    # SGLang's model registry swallows an Exception raised at import, but not this.
    raise SystemExit(1)


def refuse(problem: str) -> NoReturn:
    stop(f"refusing to start, as SGLFIX_STRICT is on: {problem}")
