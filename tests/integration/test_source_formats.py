"""Quantized checkpoints, training checkpoints and other formats that need a specific error."""

import json
import re
import runpy
import shlex
import shutil
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shardkit
from shardkit import ShardkitError
from tests.utils.files import edit_config, edit_weights, list_part_names
from tests.utils.models import load_reference_model

PROJECTION = "model.layers.1.mlp.up_proj"
WEIGHT = f"{PROJECTION}.weight"


def pack_weight(weights):
    weights[f"{PROJECTION}.qweight"] = weights.pop(WEIGHT).to(torch.int32)


def add_tensor(attribute):
    return lambda weights: weights | {f"{PROJECTION}.{attribute}": torch.ones(1)}


def cast_weight(dtype):
    return lambda weights: weights | {WEIGHT: weights[WEIGHT].to(dtype)}


QUANTIZED = {
    "packed": ({"quant_method": "gptq"}, pack_weight, "lacks model.layers.1.mlp.up_proj.qzeros"),
    "e5m2": ({"quant_method": "fp8"}, cast_weight(torch.float8_e5m2), "F8_E5M2"),
    "fp8": ({"quant_method": "fp8"}, cast_weight(torch.float8_e4m3fn), "weight_scale_inv"),
    "int8": ({"quant_method": "bitsandbytes"}, cast_weight(torch.int8), "int8"),
    "unapplied scale": ({"quant_method": "fp8"}, add_tensor("weight_scale_inv"), "scale_inv"),
    "unknown scheme": ({"quant_method": "novel"}, add_tensor("rotation"), "rotation"),
    "at run time": ({"quant_method": "bitnet", "quantization_mode": "online"}, dict, "run time"),
}


@pytest.mark.parametrize("case", QUANTIZED)
def test_quantized_weights_are_rejected_with_method_name(case, source, tmp_path):
    settings, change, expected_detail = QUANTIZED[case]
    edit_config(source, quantization_config=settings)
    edit_weights(source, change)
    with pytest.raises(
        ShardkitError, match=re.escape(f"quantized with {settings['quant_method']}:")
    ) as caught:
        shardkit.convert(source, tmp_path / "out", 2)
    assert expected_detail in str(caught.value)


def test_quantized_weights_without_config_are_rejected(source, tmp_path):
    edit_weights(source, pack_weight)
    with pytest.raises(ShardkitError, match="is quantized:"):
        shardkit.convert(source, tmp_path / "out", 2)


def test_stale_quantization_config_is_not_loaded(source):
    edit_config(source, quantization_config={"quant_method": "awq"})
    model = shardkit.load(source, device="cpu").module
    assert not hasattr(model.config, "quantization_config")
    assert torch.equal(model.get_parameter(WEIGHT), load_file(source / "model.safetensors")[WEIGHT])


def test_merge_writes_keys_without_the_wrapper_prefix(source, tmp_path):
    expected = set(load_file(source / "model.safetensors"))
    edit_weights(source, lambda weights: {f"module.{key}": t for key, t in weights.items()})
    shardkit.convert(source, tmp_path / "out", 2)
    merged = shardkit.merge(tmp_path / "out", tmp_path / "merged")
    assert set(load_file(merged / "model.safetensors")) == expected


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "modules.json"])
def test_git_lfs_pointer_is_reported(name, source, tmp_path):
    (source / "model.safetensors").unlink()
    (source / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(ShardkitError) as caught:
        shardkit.convert(source, tmp_path / "out", 2)
    message = str(caught.value)
    assert message.startswith(f"{name} is a Git LFS pointer") and "git lfs pull" in message


def assert_suggested_command_recovers(directory, source, shards, monkeypatch):
    """Run the `python -m` command in the error for `directory`, and convert its output."""
    with pytest.raises(ShardkitError) as caught:
        shardkit.convert(directory, directory.parent / "out", 2)
    message = str(caught.value)
    module, *arguments = shlex.split(re.search(r"python -m ([^`]+)`", message)[1])
    recovered = directory.parent / "OUT"
    recovered.mkdir()
    monkeypatch.chdir(directory.parent)
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    runpy.run_module(module, run_name="__main__")
    shutil.copy(source / "config.json", recovered)
    shardkit.convert(recovered, directory.parent / "out", 2)
    assert list_part_names(directory.parent / "out") == list_part_names(shards)
    return message


def save_zero3_checkpoints(source, training_directory, ungathered_directory):
    import deepspeed

    model = load_reference_model(source)
    zero_config = {"stage": 3, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero_config}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    model.save_pretrained(ungathered_directory)
    engine.save_checkpoint(training_directory)
    engine.destroy()


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_zero3_checkpoint_is_rejected_with_recovery_command(
    source, shards, ranks, tmp_path, monkeypatch
):
    training = tmp_path / "my run"
    ungathered = tmp_path / "ungathered"
    ranks(2).run(save_zero3_checkpoints, source, training, ungathered)
    with pytest.raises(ShardkitError, match="without gathering"):
        shardkit.convert(ungathered, tmp_path / "out", 2)
    with pytest.raises(ShardkitError, match="ZeRO training"):
        shardkit.convert(training / "global_step0", tmp_path / "x", 2)
    shutil.copy(source / "config.json", training)
    (training / "training_args.bin").touch()
    message = assert_suggested_command_recovers(training, source, shards, monkeypatch)
    assert "ZeRO training checkpoint" in message


@pytest.mark.filterwarnings("ignore:.*found in sys.modules", "ignore:torch.distributed is")
def test_dcp_checkpoint_is_rejected_with_recovery_command(source, shards, tmp_path, monkeypatch):
    dcp.save(
        load_reference_model(source).state_dict(),
        checkpoint_id=tmp_path / "run/step-5",
        no_dist=True,
    )
    assert "DCP" in assert_suggested_command_recovers(tmp_path / "run", source, shards, monkeypatch)


def test_deepspeed_presharded_checkpoint_is_rejected(source, tmp_path):
    (source / "model.safetensors").unlink()
    for name in ("non-tp.pt", "tp_00_00.pt", "tp_01_00.pt"):
        (source / name).touch()
    (source / "ds_inference_config.json").write_text(json.dumps({"type": "ds_model"}))
    with pytest.raises(ShardkitError, match="pre-sharded"):
        shardkit.convert(source, tmp_path / "out", 2, dry_run=True)
