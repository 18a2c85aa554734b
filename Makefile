# Every target sets up what it needs, in .venv and .envs. None needs root.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
SOURCES := Cargo.toml Cargo.lock pyproject.toml $(shell find build_support rust python -type f -not -name '*.pyc')

# Each toolchain needs an environment of its own. The MPIs are also launchers and benchmark peers.
ON_X86 = $(if $(filter x86_64,$(shell uname -m)),$(1))
MPIS := openmpi mpich $(call ON_X86,impi)
HAS_CONDA := $(shell command -v micromamba)
ICPX := $(if $(HAS_CONDA),icpx)
TOOLCHAINS := $(patsubst %,.envs/%/.ready,$(MPIS) cuda $(call ON_X86,oneccl dpctl $(ICPX)))
packages.openmpi := openmpi mpi4py numpy
packages.mpich := --group mpich mpi4py numpy
packages.impi := impi-devel mpi4py numpy
packages.cuda := --group nvcc --group nccl
# The oldest frameworks that are tested.
# The newest Keras cannot save a model with the NumPy 1 that this TensorFlow needs.
packages.old-tf := --group test scikit-learn 'tensorflow-cpu==2.16.*' 'keras==3.3.*'
packages.old-jax := --group test scikit-learn jax==0.4.38
TORCH_RELEASES ?= 2.6 2.7 2.8 2.9 2.10 2.11 2.12 2.13 2.14 2.15 2.16
# conda-forge's CPU builds are a third of the size of PyPI's, but not every release has one.
TORCH_FROM_CONDA := $(if $(HAS_CONDA),2.6 2.7 2.8 2.9 2.10 2.12 2.13 2.14)

# Property tests draw the same cases in every run, unless another seed is given.
export PROPTEST_RNG_SEED ?= 0
# Or cargo would look for make's job slots.
unexport MAKEFLAGS MFLAGS
BUILD := $(BIN)/maturin build --release --locked --interpreter $(BIN)/python --out dist

.PHONY: demo plugins test quick old-frameworks torch-releases soak fuzz memcheck lint bench
.PHONY: clean soak-elastic schedules remedies

demo: .venv/.alcoll
	$(INSTALL) numpy
	$(BIN)/alcoll run -n 4 $(BIN)/python examples/allreduce.py

# Builds and installs a wheel with every plugin that the toolchains allow.
plugins: .venv/.plugins

# While one test waits, two others can use two cores.
# tests/harness/schedule.py says what runs beside what.
WORKERS ?= 3
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder

# With -j these overlap: compilers then fill the time that jobs spend waiting.
.PHONY: test-rust test-python test-long test-horovod test-builder test-doubles
test: test-python test-rust

test-rust:
	nice cargo test --locked --workspace --exclude alcoll-python

# Or they would be compiled within the time limit of the first test that needs them.
test-builder: .venv/.test
	PYTHONPATH=tests $(BIN)/python -c 'from harness.building import builder; builder()'

test-doubles: .envs/cuda/.ready .venv/.frameworks test-builder
	PYTHONPATH=tests $(BIN)/python -m doubles.cuda.build

test-python: .venv/.plugins .venv/.ray test-doubles $(if $(HAS_CONDA),.envs/openssh/.ready)
	$(PYTEST) -m "not alone and not long"
	$(BIN)/pytest -m alone

# The rest: see tests/harness/long.py.
test-long: .venv/.plugins .venv/.trainers .envs/torch-2.11/.ready test-doubles
	$(PYTEST) -m long
	cargo test --locked -p alcoll-control --test sim deadlocks -- --ignored

# Beside real Horovod, and under libraries that were written for it.
test-horovod: .venv/.alcoll .venv/.test .venv/.frameworks .envs/horovod/.ready .envs/horovod-tf/.ready .envs/horovod-libraries/.ready
	DIFFERENTIAL_SEED=$(SEED) $(BIN)/pytest tests/horovod/differential tests/horovod/libraries

quick: .venv/.alcoll .venv/.test
	$(PYTEST) -m "not slow"

# Longer forms of what `test` runs: see docs/testing.md.
SEED ?= 0
FAULTS ?= 1000
HOSTS ?= 0
CASES ?= 100000
KILLS ?= 1000
SCHEDULES ?= 100000

soak: .venv/.alcoll .venv/.test
	PYTHONPATH=tests OMP_NUM_THREADS=1 $(BIN)/python -m soak.chaos --seed $(SEED) --faults $(FAULTS) --hosts $(HOSTS)
	SOAK_CALLS=1000000 $(BIN)/pytest -s tests/soak/test_limits.py

soak-elastic: .venv/.alcoll .venv/.test
	PYTHONPATH=tests $(BIN)/python -m soak.elastic --seed $(SEED) --kills $(KILLS)

schedules:
	REGROUP_SEED=$(SEED) REGROUP_SCHEDULES=$(SCHEDULES) \
		cargo test --locked --release -p alcoll-regroup --test sim -- --nocapture

fuzz:
	PROPTEST_RNG_SEED=$(SEED) PROPTEST_CASES=$(CASES) \
		cargo test --locked --workspace --exclude alcoll-python fuzz

remedies: .venv/.build .venv/.test .envs/conda/.ready
	$(BIN)/pytest --verbose tests/build/remedies.py

memcheck: .venv/.plugins .venv/.test
	PYTHONPATH=tests $(BIN)/python -m soak.memcheck $(BACKENDS)

# The training tests, with the same wheel.
old-frameworks: .venv/.plugins $(patsubst %,.envs/old-%/.ready,tf jax)
	for old in .envs/old-tf .envs/old-jax; do \
		$(BIN)/uv pip install --quiet --reinstall --python $$old/bin/python dist/*.whl ./horovod || exit; done
	.envs/old-tf/bin/python -m pytest tests/training/tensorflow tests/horovod/tensorflow
	.envs/old-jax/bin/python -m pytest tests/training/jax

# One release at a time, and on after a failure. Without bytecode, imports take most of the time.
# conda-forge's inductor looks for headers under CONDA_PREFIX.
TORCH_TESTS ?= tests/training/c10d tests/training/torch
torch-releases: .venv/.plugins $(TORCH_RELEASES:%=.envs/torch-%/.ready)
	unset PYTHONDONTWRITEBYTECODE; failed=; for release in $(TORCH_RELEASES); do \
		echo "torch $$release"; python=.envs/torch-$$release/bin/python; \
		$(BIN)/uv pip install --quiet --reinstall --python $$python dist/*.whl ./horovod && \
		CONDA_PREFIX=$(CURDIR)/.envs/torch-$$release $$python -m pytest $(TORCH_TESTS) -k 'not test_a_middle_release and not trainers' \
		|| failed="$$failed $$release"; done; \
	test -z "$$failed" || { echo "Failed on torch$$failed."; false; }

lint: .venv/.lint .venv/.test .venv/.ray $(if $(HAS_CONDA),.envs/actionlint/.ready)
	cargo fmt --all --check
	nice cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	nice $(BIN)/mypy
	$(if $(HAS_CONDA),.envs/actionlint/bin/actionlint,@echo "The workflows are not checked without micromamba.")

# Also redraws the README's plot.
bench: .venv/.plugins .venv/.test .venv/.frameworks .venv/.plot
	$(BIN)/python benchmarks/compare.py --json target/bench.json
	$(BIN)/python benchmarks/plot.py target/bench.json docs/speed.svg

clean:
	rm -rf .venv .envs dist gpu-kit target

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("alcoll needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	touch $@

.venv/.build .venv/.cmake .venv/.test .venv/.frameworks .venv/.lint .venv/.plot .venv/.release: .venv/.%: pyproject.toml $(BIN)/uv
	$(INSTALL) --group $*
	touch $@

# alcoll itself comes from the wheel that is built here.
.venv/.test: .venv/.horovod
.venv/.horovod: horovod/pyproject.toml $(wildcard horovod/src/*.p*) $(BIN)/uv
	$(INSTALL) --reinstall --no-deps ./horovod
	touch $@

# Resolved with the frameworks, so that they replace none of their packages.
.venv/.trainers .venv/.ray: .venv/.%: .venv/.frameworks
	$(INSTALL) --group frameworks --group $*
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

# torch 2.6's compiler needs setuptools, and does not say so.
.envs/torch-%/.ready: | $(BIN)/uv
	$(if $(filter $*,$(TORCH_FROM_CONDA)), \
		micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels \
			-c conda-forge 'pytorch=$*.*=cpu*' 'python>=3.11' python-gil, \
		$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)) && \
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python \
		--group test scikit-learn setuptools 'torch==$*.*' $(READY)

# Their tests put this folder before .venv's packages, which are too new for Lightning 1.9.
.envs/horovod-libraries/.ready: pyproject.toml | $(BIN)/uv
	rm -rf $(@D)
	$(INSTALL) --no-deps --target $(@D) --group horovod-libraries
	touch $@

conda.actionlint := actionlint
conda.conda := conda
conda.openssh := openssh
conda.horovod := 'horovod=0.28.1=cpu*' 'pytorch=2.1.*=cpu*' 'numpy<2' mpich=4.2
# Its TensorFlow and its torch do not fit in one environment.
conda.horovod-tf := 'horovod=0.28.1=cpu*' 'tensorflow=2.15.*=cpu*' mpich

include make/oneapi.mk make/release.mk

# Every variable conda.NAME is an environment.
$(patsubst conda.%,.envs/%/.ready,$(filter conda.%,$(.VARIABLES))): .envs/%/.ready:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels -c conda-forge \
		$(conda.$*)
	touch $@
