"""The package has the recipe's plugins, and was built from no MPI but the recipe's."""

import alcoll

plan = alcoll.build_info()
names = {plugin["name"] for plugin in plan["plugins"]}
assert names == {"cuda", "nccl", "mpi-abi", "mpi-mpich", "mpi-openmpi"}, names
for found in plan["components"]["mpi"]["details"].values():
    assert "," not in found, f"the build saw several MPIs of one family: {found}"
assert alcoll._native.inspect_plugin("cuda")["version"].startswith("CUDA 12.")
