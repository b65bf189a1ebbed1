PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest/bin/python
QUICK_TESTS := $(addprefix tests/,numerics models study/sheets test_cli.py test_docs.py)

.PHONY: demo test oldest lint reference figures benchmarks cuda

demo: .venv/installed
	$(BIN)/python -m torchal.demo

test: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2

# The quick tests, on the oldest release of each dependency that setup.cfg allows. pip takes too
# long to find test tools that go with those, and a later pyarrow needs NumPy 2.
oldest:
	$(PYTHON) -m venv .venv/oldest
	sed -n 's/^ *\([a-z0-9-]*\)>=\(.*\)/\1==\2.*/p' setup.cfg > .venv/oldest/pins.txt
	$(OLDEST) -m pip install --quiet uv
	$(OLDEST) -m uv pip install --quiet --constraints .venv/oldest/pins.txt --editable ".[test,fast]" "pyarrow<22"
	OMP_NUM_THREADS=1 $(OLDEST) -m pytest -W ignore::DeprecationWarning $(QUICK_TESTS)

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
