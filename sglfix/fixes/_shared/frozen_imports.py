"""Keeps the imports out of garbage collections: they last as long as the process."""

import gc

_are_frozen = False


def freeze_imports() -> None:
    global _are_frozen
    gc.freeze()
    _are_frozen = True


def imports_are_frozen() -> bool:
    """Asking the collector would walk them all."""
    return _are_frozen
