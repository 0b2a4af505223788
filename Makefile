PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test lint bench gpu-compile gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable ".[dev]"
# The oracle for the NLB tests pins a pandas that no longer installs, and runs on the current one.
	$(PIP) --no-deps nlb_tools
# These peers would bring packages that replace torch.
	$(PIP) --no-deps spikingjelly snnlab loguru
	touch $@

.venv/peers: .venv/installed
	$(PIP) --editable ".[bench]"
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

# Needs no GPU.
gpu-compile: setup
	TRITON_INTERPRET=0 $(BIN)/python -m tests.kernels.compile_offline

# Needs no installation: without a .venv it uses $(PYTHON), with its torch, Triton, Numba, Lightning and pytest.
AT_HAND := $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))

gpu-check:
	@$(AT_HAND) -c "import torch; assert torch.cuda.is_available()" 2>/dev/null \
		|| { echo "gpu-check: no GPU found: $(AT_HAND) has no PyTorch that sees one" >&2; exit 1; }
	$(AT_HAND) -m pytest --quiet -k triton $$($(AT_HAND) -c "import xdist; print('-n auto --maxprocesses 14')" 2>/dev/null)
	$(AT_HAND) -m benchmarks.run --systems snnfuse pytorch jax spikingjelly --modes train --out runs/gpu-check
