"""Fine-tune T5 with Trainer under ZeRO-3, on lines of {"input": "...", "target": "..."}.

torchrun --nproc-per-node 8 recipes/finetune_t5.py google-t5/t5-11b pairs.jsonl tuned --offload
"""

import argparse
import json

import torch
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import shardkit

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("source", help="a checkpoint or shards, in a directory or on the Hub")
parser.add_argument("pairs", help="a JSON Lines file")
parser.add_argument("out", help="output directory for the fine-tuned model")
parser.add_argument("--epochs", type=float, default=1)
parser.add_argument("--batch-size", type=int, default=4, help="per rank")
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--fp32", action="store_true", help="train in float32; required on a CPU")
parser.add_argument(
    "--offload", action="store_true", help="offload weights and optimizer to the CPU"
)
parser.add_argument("--local_rank", help="passed by deepspeed; shardkit reads LOCAL_RANK instead")
options = parser.parse_args()

zero_config = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
if options.offload:
    offload_config = {"device": "cpu", "pin_memory": True}
    zero_config |= {"offload_param": offload_config, "offload_optimizer": offload_config}
config = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": not options.fp32},
    "zero_optimization": zero_config,
}

model = shardkit.load_zero3(options.source, config)
tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
with open(options.pairs, encoding="utf-8-sig") as lines:
    pairs = [json.loads(line) for line in lines if line.strip()]
trainer = Trainer(
    model,
    TrainingArguments(
        options.out,
        deepspeed=config,
        bf16=not options.fp32,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        logging_steps=1,
        save_strategy="no",
    ),
    train_dataset=[
        tokenizer(pair["input"], text_target=pair["target"], truncation=True, max_length=512)
        for pair in pairs
    ],
    data_collator=DataCollatorForSeq2Seq(tokenizer),
    processing_class=tokenizer,
)
world_size = torch.distributed.get_world_size()
if trainer.args.world_size != world_size:
    raise SystemExit(
        f"Trainer has world_size={trainer.args.world_size}, but {world_size} ranks are running. "
        "Without GPUs, use --nproc-per-node 1."
    )
trainer.train()
trainer.save_model()
