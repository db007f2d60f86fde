"""The usual `deepspeed.init_inference` script, ported. Launch it with `deepspeed --num_gpus N`."""

import argparse

from transformers import pipeline

import shardkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="shards, or the checkpoint that the original script loaded")
parser.add_argument("--prompt", default="DeepSpeed is")
parser.add_argument("--dtype", help="float16, bfloat16 or float32; by default, the stored one")
parser.add_argument("--local_rank", help="passed by deepspeed; shardkit reads LOCAL_RANK instead")
options = parser.parse_args()

# With DeepSpeed alone, every rank loads the whole model and then keeps its own partition:
#
#     generator = pipeline("text-generation", model=options.model, device=local_rank)
#     generator.model = deepspeed.init_inference(
#         generator.model,
#         tensor_parallel={"tp_size": world_size},
#         dtype=torch.float16,
#         replace_with_kernel_inject=True,
#     )
engine = shardkit.load(options.model, dtype=options.dtype)
generator = pipeline(
    "text-generation", model=engine.module, tokenizer=engine.name_or_path, device=engine.device
)

(output,) = generator(options.prompt, do_sample=False, max_new_tokens=32)
if engine.tp_rank == 0:
    print(output["generated_text"])
