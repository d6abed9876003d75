"""Orders version strings. An SGLang image need not have `packaging`."""

import re

_VERSION = re.compile(r"v?(\d{1,9})(?:\.(\d{1,9}))?(?:\.(\d{1,9}))?(?:\.post(\d{1,9}))?")


def numbers(version: str | None) -> tuple[int, ...]:
    """Empty if it is no version. A pre-release counts as its release."""
    found = _VERSION.match(version or "")
    return tuple(map(int, found.groups("0"))) if found else ()


def is_older(version: str | None, than: str) -> bool:
    return () < numbers(version) < numbers(than)


def names_a_release(version: str | None) -> bool:
    """SGLang's have three numbers. An image's `0.0.0.dev1` tells nothing."""
    found = _VERSION.match(version or "")
    return bool(found and found[3]) and any(numbers(version))
