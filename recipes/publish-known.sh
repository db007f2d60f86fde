#!/usr/bin/env bash
# Run publish.sh with the settings for a well-known model. README.md lists the disk space required.
#   publish-known.sh NAME REPO_ID
set -euo pipefail
quantize=
case ${1:-} in
    deepseek-v3)     source=deepseek-ai/DeepSeek-V3 dtype=bfloat16 tp_sizes=(8 16) ;;
    gpt-oss-120b)    source=openai/gpt-oss-120b     dtype=bfloat16 tp_sizes=(1 2 4) ;;
    qwen3.5-35b)     source=Qwen/Qwen3.5-35B-A3B    dtype=         tp_sizes=(2 4) ;;
    bloom-176b)      source=bigscience/bloom        dtype=bfloat16 tp_sizes=(8) ;;
    bloom-176b-int8) source=bigscience/bloom        dtype=bfloat16 tp_sizes=(4 8) quantize=int8 ;;
    llama-65b)       source=huggyllama/llama-65b    dtype=float16  tp_sizes=(2 4 8) ;;
    opt-66b)         source=facebook/opt-66b        dtype=float16  tp_sizes=(2 4 8) ;;
    gpt-j-6b)        source=EleutherAI/gpt-j-6b     dtype=float16  tp_sizes=(1 2 4) ;;
    gpt-neo-2.7b)    source=EleutherAI/gpt-neo-2.7B dtype=float16  tp_sizes=(1 2 4) ;;
    *)
        echo "usage: $0 NAME REPO_ID" >&2
        echo "NAME is deepseek-v3, gpt-oss-120b, qwen3.5-35b, bloom-176b, bloom-176b-int8," \
            "llama-65b, opt-66b, gpt-j-6b or gpt-neo-2.7b." >&2
        exit 2
        ;;
esac
repo=${2:?REPO_ID is required}
DTYPE=$dtype QUANTIZE=$quantize exec "$(dirname "$0")/publish.sh" "$source" "$repo" "${tp_sizes[@]}"
