# Every target sets up what it needs, in .venv and .envs. None needs root.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
SOURCES := Cargo.toml Cargo.lock pyproject.toml $(shell find build_support rust python -type f -not -name '*.pyc')

# Each toolchain needs an environment of its own. The MPIs are also launchers and benchmark peers.
ON_X86 = $(if $(filter x86_64,$(shell uname -m)),$(1))
MPIS := openmpi mpich $(call ON_X86,impi)
ICPX := $(if $(shell command -v micromamba),icpx)
TOOLCHAINS := $(patsubst %,.envs/%/.ready,$(MPIS) cuda $(call ON_X86,oneccl $(ICPX)))
packages.openmpi := openmpi mpi4py numpy
packages.mpich := --group mpich mpi4py numpy
packages.impi := impi-devel mpi4py numpy
packages.cuda := --group nvcc --group nccl
packages.oneccl := --group oneccl

export MATURIN_NO_MISSING_BUILD_BACKEND_WARNING := 1
BUILD := $(BIN)/maturin build --release --locked --interpreter $(BIN)/python --out dist

.PHONY: demo plugins test quick lint bench clean

demo: .venv/.alcoll
	$(INSTALL) numpy
	$(BIN)/alcoll run -n 4 $(BIN)/python examples/allreduce.py

# Builds and installs a wheel with every plugin that the toolchains allow.
plugins: .venv/.plugins

test: .venv/.plugins .venv/.test .venv/.frameworks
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

bench: .venv/.plugins .venv/.test .venv/.frameworks
	$(BIN)/python benchmarks/compare.py

clean:
	rm -rf .venv .envs dist target

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("alcoll needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	touch $@

.venv/.build .venv/.cmake .venv/.test .venv/.frameworks .venv/.lint: .venv/.%: pyproject.toml $(BIN)/uv
	$(INSTALL) --group $*
	touch $@

.venv/.alcoll: .venv/.build $(SOURCES)
	rm -rf dist .venv/.plugins
	$(BUILD)
	$(INSTALL) --reinstall dist/*.whl
	touch $@

# The tests know which settings select each toolchain. This wheel also serves the lighter targets.
.venv/.plugins: .venv/.build .venv/.cmake $(SOURCES) $(TOOLCHAINS)
	rm -rf dist
	$(BIN)/python tests/harness/toolchains.py $(BUILD)
	$(INSTALL) --reinstall dist/*.whl
	touch .venv/.alcoll $@

# Outside CI, a toolchain that does not install only makes its tests skip.
READY = && touch $@ || { echo "The toolchain in $(@D) did not install."; test -z "$$CI"; }

.envs/%/.ready: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python $(packages.$*) $(READY)

# Intel's compiler is not on PyPI.
.envs/icpx/.ready:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels -c conda-forge \
		dpcpp_linux-64=2025.3.2 'intel-opencl-rt=2025.3.*' $(READY)
