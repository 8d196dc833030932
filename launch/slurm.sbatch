#!/bin/bash
# Run a script under Slurm. Options on the command line replace those below:
#   sbatch launch/slurm.sbatch script.py [arguments ...]
#   sbatch --nodes=8 --ntasks-per-node=4 --gpus-per-node=4 launch/slurm.sbatch script.py
#SBATCH --job-name=mpicoll
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=1
#SBATCH --time=00:30:00
set -euo pipefail

# The job inherits the environment that it was submitted from. Or else set it up here:
#   module load openmpi
#   source ~/mpicoll-env/bin/activate

# How ranks find each other: pmi2 for MPICH and Intel MPI, pmix for Open MPI, cray_shasta for Cray's.
export SLURM_MPI_TYPE="${SLURM_MPI_TYPE:-pmi2}"

# Ask for GPUs by node, not by task. Every rank then sees all of its node's, which CUDA IPC and NCCL need,
# and `mpicoll run` makes the one for its local rank current.
export MPICOLL_LAUNCHER=srun
exec "${PYTHON:-python3}" -m mpicoll run -n "${SLURM_NTASKS:-$((SLURM_JOB_NUM_NODES * SLURM_NTASKS_PER_NODE))}" \
    --launcher-args="--kill-on-bad-exit --cpus-per-task=${SLURM_CPUS_PER_TASK:-1}" "$@"
