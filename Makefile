PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick lint matrix

demo: .venv/ready
	$(BIN)/python -m tools.demo

test: lint
	$(BIN)/pytest --numprocesses 2

test-quick: lint
	$(BIN)/pytest --numprocesses 2 -m "not sglang and not gpu"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

matrix: .venv/ready
	$(BIN)/python -m tools.matrix

.venv/ready: pyproject.toml sglfix.pth
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
