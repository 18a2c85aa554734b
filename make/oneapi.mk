# Intel's toolchains.

packages.oneccl := --group oneccl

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
