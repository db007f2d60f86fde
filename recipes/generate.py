"""Generate from shards on the Hub or in a directory, under torchrun or deepspeed."""

import argparse

from transformers import AutoTokenizer

import shardkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shards")
parser.add_argument("--prompt", default="DeepSpeed is")
parser.add_argument("--local_rank", help="passed by deepspeed; shardkit reads LOCAL_RANK instead")
options = parser.parse_args()

engine = shardkit.load(options.shards)
tokenizer = AutoTokenizer.from_pretrained(engine.module.name_or_path)
inputs = tokenizer([options.prompt], return_tensors="pt").to(engine.module.device)
tokens = engine.generate(**inputs, max_new_tokens=32, do_sample=False)
if engine.tp_rank == 0:
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
