"""ZeRO inference: each rank stores a partition of every weight and generates from its prompts.

torchrun --nproc-per-node 2 recipes/zero_inference.py SOURCE --prompt "One" --prompt "Two"
"""

import argparse

import deepspeed
from transformers import AutoTokenizer

import shardkit

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("source", help="a checkpoint or shards, in a directory or on the Hub")
parser.add_argument("--prompt", action="append", required=True)
parser.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], default="bf16")
parser.add_argument("--offload", action="store_true", help="keep the weights in host memory")
parser.add_argument("--local_rank", help="passed by deepspeed; shardkit reads LOCAL_RANK instead")
options = parser.parse_args()

config = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": options.dtype == "bf16"},
    "fp16": {"enabled": options.dtype == "fp16"},
    "zero_optimization": {"stage": 3},
}
if options.offload:
    config["zero_optimization"]["offload_param"] = {"device": "cpu", "pin_memory": True}

model = shardkit.load_zero3(options.source, config)
engine, *_ = deepspeed.initialize(model=model, config=config)
engine.eval()
tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)

# Every rank must join each all-gather, so a rank with no prompt left repeats the last one.
for start_index in range(0, len(options.prompt), engine.world_size):
    index = start_index + engine.global_rank
    prompt = options.prompt[min(index, len(options.prompt) - 1)]
    inputs = tokenizer([prompt], return_tensors="pt").to(engine.device)
    tokens = model.generate(**inputs, max_new_tokens=32, do_sample=False)
    if index < len(options.prompt):
        print(f"{index}: {tokenizer.decode(tokens[0], skip_special_tokens=True)}\n", end="")
