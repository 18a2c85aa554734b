# Intel's toolchains.

packages.oneccl := --group oneccl
packages.oneccl-2022 := --group oneccl-2022

test-python test-long: $(call ON_X86,.envs/oneccl-2022/.ready)

.PHONY: test-oneccl-2022 oneapi-remedies

# On host memory, since conda-forge has no icpx for that release.
test-oneccl-2022: .venv/.build .venv/.cmake .envs/oneccl-2022/.ready .envs/oneccl/.ready
	rm -rf target/oneccl-2022
	PATH="$(CURDIR)/$(BIN):$$PATH" ALCOLL_CUDA=off ALCOLL_MPI=off ALCOLL_SYCL=off \
		ALCOLL_ONECCL_HOME="$(realpath .envs)/oneccl-2022" $(BUILD:dist=target/oneccl-2022)
	$(BIN)/uv venv --quiet --python $(BIN)/python target/oneccl-2022/env
	$(BIN)/uv pip install --quiet --python target/oneccl-2022/env/bin/python \
		--group test --group cmake target/oneccl-2022/*.whl
	target/oneccl-2022/env/bin/pytest tests/oneccl tests/conformance -k 'oneccl and not usm'

oneapi-remedies: .venv/.cmake .venv/.test
	$(BIN)/pytest --verbose tests/build/oneapi_remedies.py

# dpctl runs on the SYCL runtime beside it, and on the tests' NumPy. The runtime's wheel does not
# register its CPU device, so this does.
.envs/dpctl/.ready: .envs/oneccl/.ready
	mkdir -p $(@D)/vendors
	echo "$(realpath $(<D))/lib/libintelocl.so" > $(@D)/vendors/intel-cpu.icd
	test -e $< && $(BIN)/uv pip install --quiet --compile-bytecode --no-deps \
		--python $(<D)/bin/python --group dpctl $(READY)

# Intel's compiler is not on PyPI.
.envs/icpx/.ready:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels -c conda-forge \
		dpcpp_linux-64=2025.3.2 'intel-opencl-rt=2025.3.*' $(READY)
