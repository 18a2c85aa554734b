# What is published, and its checks. See docs/releasing.md.

.PHONY: release gpu-kit installs conda aarch64 licenses

conda.newest-python := python
# gcc 8 has the libstdc++ of the oldest systems with glibc 2.28.
# The linker would take symbol versions from a newer library.
conda.manylinux := sysroot_linux-64=2.28 gxx_impl_linux-64=8.5 libstdcxx-ng=8.5
# CUDA 12's runtime runs on the drivers of 12 and of 13. PyPI has no nvcc for it.
conda.cuda12 := cuda-version=12.9 cuda-nvcc-impl cuda-cudart-static
packages.nccl12 := --group nccl-cu12
conda.rattler-build := rattler-build
conda.aarch64 := rust=1.89 rust-std-aarch64-unknown-linux-gnu=1.89

# The environments of these names, joined by colons.
PREFIXES = "$$(for name in $(1); do echo "$(CURDIR)/.envs/$$name"; done | paste -sd:)"
ASSEMBLE := ALCOLL_CUDA_MAJOR=12 ALCOLL_NCCL=on $(BIN)/python build_support/release/assemble.py .envs/manylinux
FOR_CUDA := cuda12 nccl12
FOR_RELEASE := $(FOR_CUDA) openmpi mpich icpx oneccl
# The prefixes of the second oneAPI. Without its icpx, the wheel serves only host memory there.
NEWER_ONEAPI ?= $(CURDIR)/.envs/oneccl-2022

# The sdist and the wheel with every plugin, audited.
RELEASE := target/dist
release: .venv/.build .venv/.cmake .venv/.release $(patsubst %,.envs/%/.ready,manylinux oneccl-2022 $(FOR_RELEASE))
	ALCOLL_PREFIXES=$(call PREFIXES,$(FOR_RELEASE)) ALCOLL_MPI=on ALCOLL_SYCL=on ALCOLL_ONECCL=on \
		$(ASSEMBLE) $(RELEASE) --oneapi "$(NEWER_ONEAPI)"
	$(BIN)/python build_support/release/audit.py $(RELEASE)/alcoll-*.whl
	$(BIN)/python build_support/release/sdist.py $(RELEASE)
	$(BIN)/uv build --quiet --no-create-gitignore --out-dir $(RELEASE) horovod

# What `tests/gpu/run.py --kit gpu-kit` needs on a machine with a GPU, but no Rust and no index.
# alcoll's wheel is made as a release's is, so it suits any Python and glibc there. See docs/gpu.md.
GPU_PYTHON ?= 3.12
gpu-kit: .venv/.build .venv/.release $(patsubst %,.envs/%/.ready,manylinux $(FOR_CUDA))
	ALCOLL_PREFIXES=$(call PREFIXES,$(FOR_CUDA)) $(ASSEMBLE) $@
	$(BIN)/uv tool run --quiet --from 'pip>=25.1' pip download --quiet --group test --dest $@ \
		--only-binary :all: --python-version $(GPU_PYTHON) \
		$(patsubst %,--platform manylinux%_x86_64,_2_28 _2_27 _2_17 2014)
	du -sh $@

# Installs what `make release` left, and the checkout, in every way that the docs name.
installs: .venv/.test .venv/.cmake .venv/.release .envs/newest-python/.ready
	$(BIN)/pytest --verbose tests/build/installs.py

# Builds the conda package from the sdist, and runs the recipe's tests.
conda: .venv/.build .envs/rattler-build/.ready
	rm -rf target/conda/source
	$(BIN)/python build_support/release/sdist.py target/conda/source
	cd target/conda/source && tar --extract --strip-components 1 --file *.tar.gz && rm *.tar.gz
	.envs/rattler-build/bin/rattler-build build --channel conda-forge \
		--recipe target/conda/source/packaging/conda --output-dir target/conda/channel

aarch64: .envs/aarch64/.ready
	PATH="$(CURDIR)/.envs/aarch64/bin:$$PATH" CARGO_TARGET_DIR=target/aarch64 \
		ALCOLL_CUDA=off ALCOLL_MPI=off ALCOLL_SYCL=off ALCOLL_ONECCL=off \
		cargo check --locked --workspace --target aarch64-unknown-linux-gnu

# After a change of Cargo.lock.
licenses:
	$(PYTHON) build_support/release/notices.py > $@/crates.new
	mv $@/crates.new $@/crates.txt
