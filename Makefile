PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint bench

train: .venv/.installed  ## make train ARGS="--model gpt2 --input_text my.txt"
	$(BIN)/torchrun train_gpt2.py $(ARGS)

test: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed-dev
	$(BIN)/python -m dev.bench $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install ".[dev]"
	touch $@ .venv/.installed
