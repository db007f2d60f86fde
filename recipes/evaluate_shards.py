"""Run lm-evaluation-harness on shards. Launch it with `shardkit run --tp N` or torchrun."""

import argparse
import json
from pathlib import Path

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable, make_table

import shardkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shards")
parser.add_argument("tasks", nargs="+")
parser.add_argument("--include-path", help="a directory of your own task files")
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--limit", type=int, help="the number of examples of each task")
parser.add_argument("--chat", action="store_true", help="apply the model's chat template")
parser.add_argument("--output", type=Path, help="a JSON file for the results and samples")
options = parser.parse_args()

engine = shardkit.load(options.shards)
# Every rank must make the same calls, so each one evaluates every example. For the same reason,
# the batch size is fixed: "auto" would depend on each rank's free memory.
results = lm_eval.simple_evaluate(
    HFLM(engine.module, batch_size=options.batch_size),
    tasks=options.tasks,
    task_manager=TaskManager(include_path=options.include_path),
    limit=options.limit,
    apply_chat_template=options.chat,
)
if engine.tp_rank == 0:
    print(make_table(results))
    if options.output:
        options.output.write_text(json.dumps(results, default=handle_non_serializable))
