"""How ranks are started on made-up hosts. A layout gives each rank's host, as in "0100".

As a program it is the launcher of a pool: `spread.py MPI|hand LAYOUT COMMAND...` makes the hosts,
and runs a job on them.
"""

import itertools
import os
import secrets
import subprocess
import sys

from harness.namespaces import Network, mpi_settings
from harness.toolchains import ENVS

# Each host believes that it has all the machine's cores to itself.
YIELDING = {
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "MPIR_CVAR_DEVICE_COLLECTIVES": "none",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "16",
}


def network_for(layout):
    return Network(int(max(layout)) + 1)


def under_mpiexec(network, mpi, layout, command, env):
    """The command and the environment of a job whose mpiexec is on the first host."""
    env = env | mpi_settings(ENVS / mpi) | YIELDING
    names = ",".join(network.hosts[int(index)].name for index in layout)
    if mpi == "openmpi":
        forwarded = [word for name in env if name.isidentifier() for word in ("-x", name)]
        options = ["--host", names, "--map-by", "seq", "--bind-to", "none", *forwarded]
    elif mpi == "mpich":
        runs = itertools.groupby(names.split(","))
        options = ["-hosts", ",".join(f"{name}:{len(list(run))}" for name, run in runs)]
    else:
        options = ["-hosts", names, "-ppn", "1"]
    mpiexec = [ENVS / mpi / "bin/mpiexec", *options, "-n", str(len(layout))]
    return [*network.hosts[0].enter, *mpiexec, *command], env


def by_hand(layout, rank):
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(len(layout)),
        "LOCAL_RANK": str(layout[:rank].count(layout[rank])),
        "LOCAL_WORLD_SIZE": str(layout.count(layout[rank])),
        "MASTER_ADDR": f"node{layout[0]}",
        "MASTER_PORT": "29500",
    }


def as_kubeflow(layout, rank):
    """Nothing says which ranks share a host."""
    return {name: value for name, value in by_hand(layout, rank).items() if "LOCAL" not in name}


def as_pmi(layout, rank):
    """A double of Cray PALS, whose PMI no MPI here speaks, and the variable that a user adds."""
    return {
        "PMI_RANK": str(rank),
        "PMI_SIZE": str(len(layout)),
        "PMI_CONTROL_PORT": "29000,29001",
        "PALS_RANKID": str(rank),
        "PALS_APID": "5eed",
        "MASTER_ADDR": f"node{layout[0]}",
    }


def as_srun(layout, rank):
    """A double of srun without PMI: the variables that it sets, and the two that a user adds."""
    ours = by_hand(layout, rank)
    hosts = sorted(set(layout))
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_PROCID": ours["RANK"],
        "SLURM_LOCALID": ours["LOCAL_RANK"],
        "SLURM_NODEID": layout[rank],
        "SLURM_NTASKS": ours["WORLD_SIZE"],
        "SLURM_STEP_NUM_TASKS": ours["WORLD_SIZE"],
        "SLURM_STEP_NUM_NODES": str(len(hosts)),
        "SLURM_STEP_NODELIST": f"node[0-{hosts[-1]}]",
        "SLURM_STEP_TASKS_PER_NODE": ",".join(str(layout.count(host)) for host in hosts),
        "MASTER_ADDR": ours["MASTER_ADDR"],
        "MASTER_PORT": ours["MASTER_PORT"],
    }


def main(launcher, layout, *command):
    with network_for(layout) as network:
        if launcher != "hand":
            words, env = under_mpiexec(network, launcher, layout, command, dict(os.environ))
            return subprocess.run(words, env=env).returncode
        env = os.environ | {"ALCOLL_SECRET": secrets.token_hex(16)}
        ranks = [
            subprocess.Popen(
                [*network.hosts[int(index)].enter, *command], env=env | by_hand(layout, rank)
            )
            for rank, index in enumerate(layout)
        ]
        return int(any(rank.wait() for rank in ranks))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
