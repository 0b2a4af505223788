PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test lint bench gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable ".[dev]"
# The oracle for the NLB tests pins a pandas that no longer installs, and runs on the current one.
	$(PIP) --no-deps nlb_tools
	touch $@

.venv/peers: .venv/installed
	$(PIP) --editable ".[bench]"
# These two would bring packages that replace torch.
	$(PIP) --no-deps spikingjelly snnlab
	touch $@

demo: setup
	$(BIN)/snn demo --out-dir runs/demo --overwrite

test: setup
	$(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/peers
	$(BIN)/python -m benchmarks.run

# Needs no installation: it uses $(PYTHON), with its torch, Triton, Numba, Lightning and pytest.
gpu-check:
	@$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check: PyTorch sees no GPU')"
	$(PYTHON) -m pytest --quiet -k triton $$($(PYTHON) -c "import xdist; print('-n auto --maxprocesses 14')" 2>/dev/null)
	$(PYTHON) -m benchmarks.run --systems snnfuse pytorch jax spikingjelly --modes train --out runs/gpu-check
