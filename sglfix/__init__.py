"""Importing sglfix turns its fixes on for this process and all its descendants."""

__version__ = "0.1.0"

from sglfix.runtime.activation import activate as _activate
from sglfix.runtime.activation import status

__all__ = ["__version__", "status"]

_activate()
