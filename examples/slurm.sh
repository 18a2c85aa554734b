#!/bin/bash
# Two nodes with two ranks each. With alcoll's environment active: sbatch examples/slurm.sh
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=10
set -euo pipefail

# srun passes it on, so the nodes need not share a home.
ALCOLL_SECRET=$(python -c 'import secrets; print(secrets.token_hex(32))')
export ALCOLL_SECRET

# Ranks meet on the first node, over TCP. For backend mpi, pass --mpi=pmix or --mpi=pmi2 instead.
srun --mpi=none --kill-on-bad-exit=1 python examples/allreduce.py
