PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: study lab test test-fast lint benchmark gpu-check

# Options go in ARGS: make study ARGS="--only 00 02 --seeds 0 1"
study: .venv/installed
	$(BIN)/unireid study $(ARGS)

# First on the path, this environment's kernel wins over any other that is called python3.
lab: .venv/installed
	JUPYTER_PATH="$(CURDIR)/.venv/share/jupyter" $(BIN)/python -m jupyterlab notebooks $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n 2 $(ARGS)

test-fast: .venv/installed
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

benchmark: .venv/installed
	$(BIN)/unireid benchmark $(ARGS)

# Needs no network once the project is installed.
gpu-check: .venv/installed
	$(BIN)/unireid benchmark --device cuda --only stage2 scoring
	$(BIN)/pytest tests/test_cuda.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy lib
	$(BIN)/lint-imports --no-cache

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("unireid needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	@echo "Compiling UMAP. That takes a few minutes, once."
	$(BIN)/python -c 'import torch; from unireid.views.layout import project; project(torch.rand(30, 4), "spectral")'
	touch $@
