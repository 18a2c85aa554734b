# Every target sets up what it needs, in .venv and .envs. None needs root.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
SOURCES := Cargo.toml Cargo.lock pyproject.toml $(shell find rust python -type f -not -name '*.pyc')

# Launchers for the tests and peers for the benchmark. Each MPI needs an environment of its own.
MPIS := openmpi mpich $(if $(filter x86_64,$(shell uname -m)),impi)
PEERS := $(MPIS:%=.envs/%/.ready)

.PHONY: demo test quick lint bench clean

demo: .venv/.alcoll
	$(INSTALL) numpy
	$(BIN)/alcoll run -n 4 $(BIN)/python examples/allreduce.py

test: .venv/.alcoll .venv/.test .venv/.frameworks $(PEERS)
	cargo test --locked --workspace --exclude alcoll-python
	$(BIN)/pytest

quick: .venv/.alcoll .venv/.test
	$(BIN)/pytest -m "not slow"

lint: .venv/.alcoll .venv/.lint .venv/.test .venv/.frameworks
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

bench: .venv/.alcoll .venv/.test .venv/.frameworks $(PEERS)
	$(BIN)/python benchmarks/compare.py

clean:
	rm -rf .venv .envs dist target

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("alcoll needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	touch $@

.venv/.build .venv/.test .venv/.frameworks .venv/.lint: .venv/.%: pyproject.toml $(BIN)/uv
	$(INSTALL) --group $*
	touch $@

.venv/.alcoll: .venv/.build $(SOURCES)
	rm -rf dist
	$(BIN)/maturin build --release --locked --interpreter $(BIN)/python --out dist
	$(INSTALL) --reinstall dist/*.whl
	touch $@

# Outside CI, an MPI that does not install only makes its tests skip.
.envs/%/.ready: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python $(subst impi,impi-rt,$*) mpi4py numpy \
		&& touch $@ || test -z "$$CI"
