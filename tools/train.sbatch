#!/usr/bin/env bash
# Train on several nodes, with one torchrun on each and one rank per GPU.
#
#   sbatch --nodes=4 tools/train.sbatch -m shardpipe.demo.train s3://corpora/libri/train-clean-100
#
# The arguments are the script, or -m MODULE, and its own. RANKS_PER_NODE and MASTER_PORT override
# what is chosen below.
#
#SBATCH --job-name=shardpipe-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

hosts=$(scontrol show hostnames "${SLURM_JOB_NODELIST:?is not set. Submit this script with sbatch.}")
export MASTER_ADDR=${hosts%%$'\n'*}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))} # jobs may share a node

# SLURM_NODEID differs between nodes, so the shell that srun starts on each must expand it.
# shellcheck disable=SC2016
exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@"
