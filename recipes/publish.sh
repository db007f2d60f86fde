#!/usr/bin/env bash
# Convert, verify and publish a model at several TP sizes.
#   publish.sh SOURCE REPO_ID TP...
# DTYPE casts the weights, and QUANTIZE=int8|fp8|int4 quantizes them. WORK is the output directory,
# and PUBLIC=1 makes a new repository public.
# UPDATE_CARD=1 regenerates the model card with every TP size. REPLACE=1 replaces the published
# model with a new version. Run the script again to resume after an interruption.
set -euo pipefail
(($# >= 3)) || { echo "usage: publish.sh SOURCE REPO_ID TP..." >&2; exit 2; }
source=$1
repo=$2
shift 2
output_directory=${WORK:-shards/${repo//\//--}}
first_shards=$output_directory/tp$1

shardkit convert "$source" "$first_shards" --tp "$1" ${DTYPE:+--dtype "$DTYPE"} \
    ${QUANTIZE:+--quantize "$QUANTIZE"} ${REPLACE:+--force}
shardkit verify "$first_shards" --against "$source"
for tp in "${@:2}"; do
    # Reshard the first shards, so that a Hub source is not downloaded again.
    shardkit convert "$first_shards" "$output_directory/tp$tp" --tp "$tp" ${REPLACE:+--force}
    shardkit verify "$output_directory/tp$tp" --against "$first_shards"
done
drop_flag=${REPLACE:+--drop-other-sizes}
for tp in "$@"; do
    shardkit push "$output_directory/tp$tp" "$repo" $drop_flag \
        ${UPDATE_CARD:+--update-card} ${PUBLIC:+--public}
    drop_flag=
done
