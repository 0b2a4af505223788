PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test lint bench bench-layers bench-circuits gpu-compile gpu-check gpu-report

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable ".[dev]"
# The oracle for the NLB tests pins a pandas that no longer installs, and runs on the current one.
	$(PIP) --no-deps nlb_tools
# These peers would bring packages that replace torch.
	$(PIP) --no-deps spikingjelly snnlab loguru neurobench
	touch $@

.venv/peers: .venv/installed Makefile
	$(PIP) --editable ".[bench]"
	$(PIP) --no-deps DCLS
	touch $@

# Each of these peers has an environment of its own. To use another, set NEST_PYTHON or BRAINPY_PYTHON.
NEST_PYTHON ?= .venv-nest/bin/python
BRAINPY_PYTHON ?= .venv-brainpy/bin/python

.venv-nest/installed: PEER := nest-simulator scipy
.venv-brainpy/installed: PEER := "brainpy[cpu]" brainevent numba scipy
.venv-nest/installed .venv-brainpy/installed: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt $(PEER)
	touch $@

PEER_ENVIRONMENTS := $(patsubst %/bin/python,%/installed,$(filter .venv-%,$(NEST_PYTHON) $(BRAINPY_PYTHON)))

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

bench-layers: .venv/peers
	$(BIN)/python -m benchmarks.layers

bench-circuits: setup $(PEER_ENVIRONMENTS)
	$(BIN)/python -m benchmarks.circuits --nest-python $(NEST_PYTHON) --brainpy-python $(BRAINPY_PYTHON)

# Needs no GPU.
gpu-compile: setup
	TRITON_INTERPRET=0 $(BIN)/python -m tests.kernels.compile_offline

# Needs no installation: without a .venv it uses $(PYTHON), with the packages that it has.
AT_HAND := $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))

# PARTS="dense-tests recurrent" runs only those. `python -m benchmarks.gpu_check --help` lists them.
gpu-check:
	$(AT_HAND) -m benchmarks.gpu_check $(if $(PARTS),--parts $(PARTS))

gpu-report: setup
	$(BIN)/python -m benchmarks.gpu_check.report
