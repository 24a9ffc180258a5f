PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test

demo: .venv/core
	$(BIN)/quarterturn demo

test: .venv/everything
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -q

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/everything: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[models,video,serve,cluster,dev]"
	touch $@ .venv/core
