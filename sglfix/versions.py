"""Orders version strings. An SGLang image need not have `packaging`."""

import re

_VERSION = re.compile(r"v?(\d{1,9})(?:\.(\d{1,9}))?(?:\.(\d{1,9}))?(?:\.post(\d{1,9}))?")
_RELEASE = re.compile(r"v?\d{1,4}\.\d{1,4}\.\d")


def numbers(version: str | None) -> tuple[int, ...]:
    """Empty if it is no version. A pre-release counts as its release."""
    found = _VERSION.match(version or "")
    return tuple(map(int, found.groups("0"))) if found else ()


def is_older(version: str | None, than: str) -> bool:
    return () < numbers(version) < numbers(than)


def names_a_release(version: str | None) -> bool:
    """SGLang's have three numbers. An image's `0.0.0.dev1` tells nothing."""
    return bool(_RELEASE.match(version or "")) and any(numbers(version))
