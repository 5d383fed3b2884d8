#!/usr/bin/env bash
# Convert a corpus as a Slurm array, one part per task. The last task to finish commits.
#
#   sbatch --array=0-15 tools/convert.sbatch librispeech /data/LibriSpeech s3://corpora/libri
#
# The arguments are those of `shardpipe convert`. To run only some tasks again, say how many parts
# there are: PARTS=16 sbatch --array=3,7 tools/convert.sbatch ...
#
#SBATCH --job-name=shardpipe-convert
#SBATCH --array=0-7
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

part=${SLURM_ARRAY_TASK_ID:?is not set. Submit this script with sbatch.}
if [[ -z ${PARTS:-} ]] && ((SLURM_ARRAY_TASK_MAX + 1 != SLURM_ARRAY_TASK_COUNT)); then
    echo "The array must be 0 to N-1 without gaps, or PARTS must be set to N." >&2
    exit 2
fi

exec shardpipe convert "$@" \
    --part "$part/${PARTS:-$SLURM_ARRAY_TASK_COUNT}" --workers "${SLURM_CPUS_PER_TASK:-1}"
