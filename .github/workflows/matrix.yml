# Fails when SGLang publishes a release that the compatibility matrix does not cover.
name: matrix

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest-sglang:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make .venv/ready
      - name: Compare the matrix with every published release
        run: .venv/bin/python -m tools.matrix --check
      - name: Bind every fix on the newest release
        if: ${{ !cancelled() }}
        run: .venv/bin/python -m tools.bind_all newest
