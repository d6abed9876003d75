"""Paths as users type them."""

import argparse
from pathlib import Path


def user_path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"no user has the home folder in {text!r}") from None
