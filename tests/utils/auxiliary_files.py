"""Sample auxiliary files, and a function that adds them to existing shards."""

import torch
from safetensors.torch import save

from shardkit.shards.manifest import parse_manifest
from shardkit.shards.writer.block_writer import compute_file_record

DENSE_WEIGHTS = "2_Dense/model.safetensors"
NESTED_CONFIGS = {"1_Pooling/config.json": b"{}", "3_Router/query/0-a/config.json": b"[]"}
MODULE_FILES = NESTED_CONFIGS | {DENSE_WEIGHTS: save({"linear.weight": torch.ones(4, 96)})}


def add_auxiliary_files(shards, files):
    manifest, _ = parse_manifest((shards / "shardkit.json").read_bytes())
    for name, data in files.items():
        (shards / name).parent.mkdir(parents=True, exist_ok=True)
        (shards / name).write_bytes(data)
    records = manifest.files | {name: compute_file_record(shards / name) for name in files}
    data = manifest.model_copy(update={"files": records}).to_bytes()
    (shards / "shardkit.json").write_bytes(data)
