"""Reads the SGLFIX_* environment variables."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

Toggle = Literal["auto", "on", "off"]

ENABLE = "SGLFIX_ENABLE"
STRICT = "SGLFIX_STRICT"
FUSION_TIMEOUT = "SGLFIX_FUSION_TIMEOUT_SECONDS"

_SWITCH_WORDS: dict[str, Toggle] = {
    **dict.fromkeys(("1", "on", "true", "yes"), "on"),
    **dict.fromkeys(("0", "off", "false", "no"), "off"),
}
_TOGGLE_WORDS: dict[str, Toggle] = {"auto": "auto", **_SWITCH_WORDS}
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_COMPARED = 64


class Settings(NamedTuple):
    enabled: bool
    strict: bool
    toggles: dict[str, Toggle]
    mistakes: list[str]


def toggle_variable(fix: str) -> str:
    return _variable_name(f"sglfix_{fix}")


def read_settings(environ: Mapping[str, str], fixes: Iterable[str]) -> Settings:
    variables = {fix: toggle_variable(fix) for fix in fixes}
    known = [ENABLE, STRICT, FUSION_TIMEOUT, *variables.values()]
    given: dict[str, str] = {}
    mistakes = []
    for spelling, value in sorted(environ.items()):
        name = _variable_name(spelling)
        if name in known:
            if name not in given or spelling == name:
                given[name] = value
        elif name.startswith("SGLFIX"):
            # The value is left out: a variable that is not ours may hold a secret.
            mistakes.append(
                f"{_shown(spelling)} is not a setting and is ignored. "
                f"Did you mean {_nearest(name, known)}?"
            )

    def read(name: str, words: dict[str, Toggle], unreadable: Toggle, effect: str) -> Toggle:
        # `docker run --env-file` keeps quotes and carriage returns in a value.
        word = _COLOUR_CODE.sub("", given.get(name, "")).strip().strip("'\"").strip().lower()
        if not word:
            return "auto"
        if word in words:
            return words[word]
        mistakes.append(
            f"{name}={_shown(given[name])} is not a valid value, so {effect}. "
            f"Did you mean {_nearest(word, words)!r}? Valid: {', '.join(words)}."
        )
        return unreadable

    # An unreadable switch takes its cautious side: it may be a mistyped kill switch.
    enabled = read(ENABLE, _SWITCH_WORDS, "off", "every fix stays off") != "off"
    killed = not enabled and not any(line.startswith(f"{ENABLE}=") for line in mistakes)
    strict = read(STRICT, _SWITCH_WORDS, "off", "strict mode stays off") == "on"
    toggles = {
        fix: read(name, _TOGGLE_WORDS, "auto", "it counts as auto")
        for fix, name in variables.items()
    }
    if killed:
        return Settings(False, False, toggles, [])
    return Settings(enabled, strict, toggles, mistakes)


def _variable_name(spelling: str) -> str:
    return spelling.strip().upper().replace("-", "_")


def _nearest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word[:_LONGEST_COMPARED], choices, n=1, cutoff=0)[0]


def _shown(text: str) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = _LONGEST_COMPARED
    return shortener.repr(text)
