# Each target builds the environment that it needs. `make test MPI=openmpi` or `MPI=impi_rt` uses another MPI.
PYTHON ?= python3
MPI ?= mpich
RANKS ?= 4
CUDA ?= 13
PYTEST_ARGS ?=
BENCH_ARGS ?=

VENV := $(if $(filter mpich,$(MPI)),.venv,.venv-$(MPI))
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-slow test-cluster test-gpu test-nvrtc torch bench lint clean

demo: $(VENV)/.runs
	$(BIN)/mpicoll run -n $(RANKS) examples/data_parallel.py

test: $(VENV)/.tests
	$(BIN)/pytest $(PYTEST_ARGS)

test-slow: $(VENV)/.tests
	$(BIN)/pytest -m slow --ranks-timeout=900 $(PYTEST_ARGS)

# Needs Debian's iproute2, slurmctld, slurmd and slurm-client, and skips with the reason where it cannot run.
test-cluster: $(VENV)/.tests
	$(BIN)/pytest tests/cluster -m cluster -rs $(PYTEST_ARGS)

# The tests of PyTorch tensors are skipped until this has been run.
torch: $(VENV)/.tests
	$(INSTALL) torch==2.13.0

bench: $(VENV)/.tests
	$(MAKE) MPI=openmpi .venv-openmpi/.runs
	$(MAKE) MPI=impi_rt .venv-impi_rt/.runs
	$(BIN)/python benchmarks/compare.py $(foreach venv,.venv-impi_rt .venv-openmpi $(VENV),--python $(venv)/bin/python) $(BENCH_ARGS)

# These have environments of their own, so that `make test` shows that nothing else needs CuPy.
test-gpu: .venv-cuda$(CUDA)/.tests
	$(<D)/bin/pytest tests -m 'gpu or toolkit' -rs --ranks-timeout=600 $(PYTEST_ARGS)

# The part of test-gpu that needs no GPU, in under half the space.
test-nvrtc: .venv-nvrtc/.tests
	$(<D)/bin/pytest tests/gpu -m toolkit $(PYTEST_ARGS)

lint: $(VENV)/.lints
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy mpicoll

clean:
	rm -rf .venv .venv-* dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(VENV)/.runs: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("mpicoll needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(if $(filter mpich,$(MPI)),-e '.[mpich]',-e . $(MPI))
	touch $@

$(VENV)/.tests: $(VENV)/.runs
	$(INSTALL) -e '.[plot,test]'
	touch $@

.venv-cuda$(CUDA)/.tests: PACKAGES = -e '.[cuda$(CUDA),test]'
.venv-nvrtc/.tests: PACKAGES = -e '.[test]' cupy-cuda13x nvidia-cuda-nvrtc nvidia-nccl-cu13
.venv-cuda$(CUDA)/.tests .venv-nvrtc/.tests: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(PACKAGES) $(MPI)
	touch $@

$(VENV)/.lints: $(VENV)/.runs
	$(INSTALL) -e '.[dev]'
	touch $@
