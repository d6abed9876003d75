"""Reads the SGLFIX_* environment variables."""

import difflib
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

Toggle = Literal["auto", "on", "off"]

ENABLE = "SGLFIX_ENABLE"
STRICT = "SGLFIX_STRICT"
FUSION_TIMEOUT = "SGLFIX_FUSION_TIMEOUT_SECONDS"
LOAD_TIMEOUT = "SGLFIX_LOAD_TIMEOUT_SECONDS"

# Making a fusion workspace may include a build of FlashInfer's kernels, which takes minutes.
_DEFAULT_SECONDS = {FUSION_TIMEOUT: 600, LOAD_TIMEOUT: 3600}
_MOST_SECONDS = 86400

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
    seconds: dict[str, int]


def toggle_variable(fix: str) -> str:
    return _variable_name(f"sglfix_{fix}")


def seconds_of(variable: str) -> int:
    return read_settings(os.environ, ()).seconds[variable]


def read_settings(environ: Mapping[str, str], fixes: Iterable[str]) -> Settings:
    variables = {fix: toggle_variable(fix) for fix in fixes}
    known = [ENABLE, STRICT, *_DEFAULT_SECONDS, *variables.values()]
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
        word = _cleaned(given.get(name, ""))
        if not word:
            return "auto"
        if word in words:
            return words[word]
        mistakes.append(
            f"{name}={_shown(given[name])} is not a valid value, so {effect}. "
            f"Did you mean {_nearest(word, words)!r}? Valid: {', '.join(words)}."
        )
        return unreadable

    def read_seconds(name: str, default: int) -> int:
        number = re.fullmatch(r"([0-9]{1,9})(\.0*)? ?s?", word := _cleaned(given.get(name, "")))
        if number and 0 < int(number[1]) <= _MOST_SECONDS:
            return int(number[1])
        if word:
            mistakes.append(
                f"{name}={_shown(given[name])} is not whole seconds from 1 to {_MOST_SECONDS}, "
                f"so it counts as {default}."
            )
        return default

    # An unreadable switch takes its cautious side: it may be a mistyped kill switch.
    enabled = read(ENABLE, _SWITCH_WORDS, "off", "every fix stays off") != "off"
    killed = not enabled and not any(line.startswith(f"{ENABLE}=") for line in mistakes)
    strict = read(STRICT, _SWITCH_WORDS, "off", "strict mode stays off") == "on"
    toggles = {
        fix: read(name, _TOGGLE_WORDS, "auto", "it counts as auto")
        for fix, name in variables.items()
    }
    seconds = {name: read_seconds(name, default) for name, default in _DEFAULT_SECONDS.items()}
    if killed:
        return Settings(False, False, toggles, [], seconds)
    return Settings(enabled, strict, toggles, mistakes, seconds)


def _cleaned(value: str) -> str:
    """`docker run --env-file` keeps quotes and carriage returns in a value."""
    return _COLOUR_CODE.sub("", value).strip().strip("'\"").strip().lower()


def _variable_name(spelling: str) -> str:
    return spelling.strip().upper().replace("-", "_")


def _nearest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word[:_LONGEST_COMPARED], choices, n=1, cutoff=0)[0]


def _shown(text: str) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = _LONGEST_COMPARED
    return shortener.repr(text)
