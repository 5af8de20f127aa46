PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-slow lint bench gpu-check test-old-triton

train: .venv/.installed  ## make train ARGS="--model gpt2 --input_text my.txt"
	$(BIN)/torchrun train_gpt2.py $(ARGS)

test: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed-dev
	$(BIN)/python -m dev.bench $(ARGS)

# Installs nothing, so that it needs no network: it uses .venv if that is there, and else $(PYTHON) as it is.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m dev.gpu_check $(ARGS)

# The oldest Triton that we support, beside the one that came with torch.
test-old-triton: .venv/.installed-dev
	test -d .venv/triton-3.6 || $(BIN)/pip install --no-deps --target .venv/triton-3.6 "triton==3.6.*"
	PYTHONPATH=.venv/triton-3.6 $(BIN)/python -m pytest -n 2 tests/test_triton.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install ".[dev]"
	touch $@ .venv/.installed
