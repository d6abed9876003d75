"""Development tools: not part of the installed package."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
