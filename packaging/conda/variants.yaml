# What conda-forge's own pinning supplies in a feedstock.
c_compiler: [gcc]
cxx_compiler: [gxx]
# The newest that CUDA 12.9 accepts.
c_compiler_version: ["14"]
cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
cuda_compiler: [cuda-nvcc]
cuda_compiler_version: ["12.9"]
rust_compiler: [rust]
