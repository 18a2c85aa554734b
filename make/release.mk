# What is published, and its checks. See docs/releasing.md.

.PHONY: release gpu-kit installs aarch64

conda.newest-python := python
# gcc 8 has the libstdc++ of the oldest systems with glibc 2.28.
conda.manylinux := sysroot_linux-64=2.28 gxx_impl_linux-64=8.5 patchelf
conda.aarch64 := rust=1.89 rust-std-aarch64-unknown-linux-gnu=1.89

# The sdist and the wheel with every plugin, audited. See docs/releasing.md.
RELEASE := target/dist
release: .venv/.build .venv/.cmake .venv/.release $(TOOLCHAINS) .envs/manylinux/.ready
	$(BIN)/python tests/harness/toolchains.py \
		$(BIN)/python build_support/release/assemble.py .envs/manylinux $(RELEASE)
	$(BIN)/python build_support/release/audit.py $(RELEASE)/alcoll-*.whl
	$(BIN)/uv build --quiet --no-create-gitignore --out-dir $(RELEASE) horovod

# What `tests/gpu/run.py --kit gpu-kit` needs on a machine with a GPU, but no Rust and no index.
# alcoll's wheel is made as a release's is, so it suits any Python and glibc there. See docs/gpu.md.
GPU_PYTHON ?= 3.12
NVIDIA = $$(echo "$(CURDIR)"/.envs/cuda/lib/python*/site-packages/nvidia)
gpu-kit: .venv/.build .venv/.release .envs/cuda/.ready .envs/manylinux/.ready
	ALCOLL_NCCL=on ALCOLL_CUDA_HOME="$(NVIDIA)/cu13" ALCOLL_NCCL_HOME="$(NVIDIA)/nccl" \
		ALCOLL_MPI=off ALCOLL_SYCL=off ALCOLL_ONECCL=off \
		$(BIN)/python build_support/release/assemble.py .envs/manylinux $@
	rm $@/*.tar.gz
	$(BIN)/uv tool run --quiet --from 'pip>=25.1' pip download --quiet --group test --dest $@ \
		--only-binary :all: --python-version $(GPU_PYTHON) \
		$(patsubst %,--platform manylinux%_x86_64,_2_28 _2_27 _2_17 2014)
	du -sh $@

# Installs what `make release` left, and the checkout, in every way that the docs name.
installs: .venv/.test .venv/.cmake .envs/newest-python/.ready
	$(BIN)/pytest --verbose tests/build/installs.py

aarch64: .envs/aarch64/.ready
	PATH="$(CURDIR)/.envs/aarch64/bin:$$PATH" CARGO_TARGET_DIR=target/aarch64 \
		ALCOLL_CUDA=off ALCOLL_MPI=off ALCOLL_SYCL=off ALCOLL_ONECCL=off \
		cargo check --locked --workspace --target aarch64-unknown-linux-gnu
