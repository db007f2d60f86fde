#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
# Each node pulls only its ranks' shards to local disk, so no shared file system is required.
#   sbatch recipes/two-nodes.sbatch REPO_ID [ARGUMENTS FOR generate.py]
# Set REVISION to a commit if the repository may change while the job starts.
set -euo pipefail
repo=${1:?REPO_ID is required}
export RANKS_PER_NODE=${SLURM_GPUS_PER_NODE##*:}
export TP=$((SLURM_JOB_NUM_NODES * RANKS_PER_NODE))
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR
export MASTER_PORT=${MASTER_PORT:-29500}

srun bash -euc '
    shards=${TMPDIR:-/tmp}/shardkit-$USER/${0//\//--}
    first_rank=$((SLURM_NODEID * RANKS_PER_NODE))
    last_rank=$((first_rank + RANKS_PER_NODE - 1))
    shardkit pull "$0" "$shards" --tp "$TP" --ranks "$first_rank-$last_rank" \
        ${REVISION:+--revision "$REVISION"} --force >&2
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" \
        --nproc-per-node "$RANKS_PER_NODE" \
        --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" \
        recipes/generate.py "$shards" "$@"
' "$repo" "${@:2}"
