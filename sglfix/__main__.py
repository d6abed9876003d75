"""`python -m sglfix`: the `sglfix` command, for installs that put no script on PATH."""

from sglfix.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
