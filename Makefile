PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint reference figures benchmarks cuda

demo: .venv/installed
	$(BIN)/python -m torchal.demo

test: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/installed-test
	$(BIN)/python docs/reference.py

figures: .venv/installed
	$(BIN)/python -m experiments.paper

benchmarks: .venv/installed-benchmarks .venv/installed-cluster
	$(BIN)/python -m pip install --quiet --no-deps bmdal-reg==3.0.2
	$(BIN)/python -m experiments.benchmarks

# Uses the caller's own Python, which must have a CUDA build of torch.
cuda:
	$(PYTHON) -m experiments.benchmarks.cuda --output figures/benchmarks/cuda

# The pin is for this environment only; the package itself takes any torch from 2.11.
.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[fast]"
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
