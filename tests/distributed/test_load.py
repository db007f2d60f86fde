"""Loading shards: memory mapping, dtypes, default devices and corrupt files."""

import importlib
import logging

import pytest
import torch
import torch.distributed as dist
import transformers

import shardkit
from shardkit import ShardkitError
from tests.utils.files import edit_config, edit_weights, flip_byte, get_part_path, read_directory
from tests.utils.models import compute_logit_error, load_reference_model, make_prompts
from tests.utils.reference import (
    BACKENDS,
    DEVICES,
    TOLERANCE,
    assert_matches_reference,
    compare_models,
    compare_with_reference,
    get_load_error,
)


def get_mapped_files(tensors):
    """Return the files that back the tensors' memory, according to /proc/self/maps."""
    with open("/proc/self/maps") as maps:
        regions = [line.split(maxsplit=5) for line in maps]
    spans = [(*(int(end, 16) for end in row[0].split("-")), row[-1].strip()) for row in regions]
    return {
        next(file for start, end, file in spans if start <= tensor.data_ptr() < end)
        for tensor in tensors
    }


def load_and_get_mapped_files(shards):
    from deepspeed import InferenceEngine

    engine = shardkit.load(shards, device="cpu")
    model = engine.module
    assert isinstance(engine, InferenceEngine) and isinstance(model, transformers.LlamaForCausalLM)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not model.training and model.model.rotary_emb.inv_freq.dtype == torch.float32
    return get_mapped_files(model.parameters())


def test_parameters_are_mapped_from_rank_and_shared_files(checkpoint, make_shards, ranks):
    shards = make_shards(checkpoint("llama-gqa-tied"), 2, "bfloat16")
    for rank, files in enumerate(ranks(2).run(load_and_get_mapped_files, shards)):
        assert files == {str(get_part_path(shards, rank)), str(next((shards / "shared").iterdir()))}


def test_modifying_a_tensor_does_not_modify_files(shards):
    before = read_directory(shards)
    for tensor in shardkit.open_shard(shards, 1).values():
        tensor.zero_()
    assert read_directory(shards) == before


def compute_error_with_edited_mask(source, shards, device):
    sharded = shardkit.load(shards, device=device, kernel_inject=False).module
    reference = load_reference_model(source).to(device)
    inputs = make_prompts([30], device)
    for model in (sharded, reference):
        model.transformer.h[0].attn.attention.bias.triu_(-4)
    return compute_logit_error(sharded(**inputs).logits, reference(**inputs).logits)


@pytest.mark.parametrize("device", DEVICES)
def test_layers_do_not_share_equal_buffers(device, checkpoint, make_shards, ranks):
    source = checkpoint("gpt_neo", window_size=1000)  # The local mask equals the global one.
    [error] = ranks(1).run(compute_error_with_edited_mask, source, make_shards(source, 1), device)
    assert error < TOLERANCE


def compare_under_meta_device(source, shards):
    with torch.device("meta"):
        engine = shardkit.load(shards, device="cpu")
        assert torch.get_default_device().type == "meta"
    return compare_models(engine, load_reference_model(source), make_prompts([9, 4]), 8)


@pytest.mark.parametrize("name", ["llama-gqa-tied", "gpt_neo", "gptj", "gemma3", "mixtral", "bert"])
def test_default_device_is_ignored(name, checkpoint, make_shards, ranks):
    source = checkpoint(name)
    assert_matches_reference(
        ranks(2).run(compare_under_meta_device, source, make_shards(source, 2))
    )


def compare_default_devices(shards, kernel_inject):
    inputs = make_prompts([9, 4], "cuda")

    def generate_logits():
        engine = shardkit.load(shards, kernel_inject=kernel_inject)
        settings = {"do_sample": True, "output_logits": True, "return_dict_in_generate": True}
        torch.manual_seed(0)
        output = engine.generate(**inputs, max_new_tokens=12, **settings)
        return torch.stack(output.logits)

    with torch.device("cuda"):
        cuda_default_logits = generate_logits()
    return cuda_default_logits.equal(generate_logits())


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_inject", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt_neo"])
def test_cuda_default_device_does_not_change_logits(
    name, kernel_inject, checkpoint, make_shards, ranks
):
    shards = make_shards(checkpoint(name, hidden_size=384), 2, "float16")
    assert ranks(2).run(compare_default_devices, shards, kernel_inject) == [True, True]


def test_tensors_renamed_by_transformers_are_loaded(checkpoint, tmp_path, monkeypatch, ranks):
    """The shards use `embed_out`, the name that older transformers gave GPT-NeoX's LM head."""
    convert = importlib.import_module("shardkit.conversion.writer")

    def plan_with_old_names(manifest, tensors):
        for table in (manifest.tensors, tensors):
            table["embed_out.weight"] = table.pop("lm_head.weight")
        return plan_shard_files(manifest, tensors)

    plan_shard_files = convert.plan_shard_files
    monkeypatch.setattr(convert, "plan_shard_files", plan_with_old_names)
    shardkit.convert(checkpoint("gpt_neox"), tmp_path, 2)
    assert "lm_head.weight" not in shardkit.open_shard(tmp_path)
    assert_matches_reference(ranks(2).run(compare_with_reference, checkpoint("gpt_neox"), tmp_path))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_loaded_tensors_equal_reference_in_target_dtype(dtype, device, checkpoint, make_shards):
    """Covers odd sizes, and tensors that span several checksum blocks."""
    source = checkpoint("llama", vocab_size=70_001, intermediate_size=333)
    engine = shardkit.load(make_shards(source, 1), device=device, dtype=dtype)
    expected = load_reference_model(source, dtype or torch.float32).state_dict()
    for name, tensor in engine.module.state_dict().items():
        assert (tensor.device.type, tensor.dtype) == (device, expected[name].dtype)
        assert torch.equal(tensor.cpu(), expected[name])


@pytest.mark.parametrize("device", DEVICES)
def test_overflowing_cast_is_rejected(device, source, tmp_path):
    edit_weights(source, lambda weights: weights["model.norm.weight"].mul_(1e6))
    shardkit.convert(source, tmp_path / "out", 1)
    with pytest.raises(ShardkitError, match="overflows float16") as error:
        shardkit.load(tmp_path / "out", device=device, dtype="float16")
    assert "model.norm.weight" in str(error.value)


CORRUPTIONS = {
    "changed weight": (lambda part: flip_byte(part, -5), "do not match their checksums"),
    "changed header": (lambda part: flip_byte(part, 8), "header is not valid"),
    "truncated": (lambda part: part.write_bytes(part.read_bytes()[:-9]), "the manifest expects"),
    "missing": (lambda part: part.unlink(), "is missing"),
}


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
@pytest.mark.parametrize("case", CORRUPTIONS)
def test_corrupt_part_raises_on_every_rank(case, device, backend, shards, ranks):
    corrupt, expected = CORRUPTIONS[case]
    part = get_part_path(shards, 1)
    corrupt(part)
    for message in ranks(2, backend).run(get_load_error, shards, device=device):
        assert message.startswith(f"Rank 1: rank-00001/{part.name}") and expected in message


def test_verify_false_skips_the_checksums(shards, ranks):
    flip_byte(get_part_path(shards, 1), -5)
    assert ranks(2).run(get_load_error, shards, verify=False) == [None, None]


def test_modified_config_is_rejected(shards, ranks):
    edit_config(shards, rms_norm_eps=0.5)
    assert all("config.json" in message for message in ranks(2).run(get_load_error, shards))


def compare_in_subgroup(source, shards, world_shards, device):
    shardkit.load(world_shards, device=device)
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return get_load_error(shards, group=group, device=device)
    return compare_with_reference(source, shards, group=group, device=device)


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_ranks_are_relative_to_group_argument(device, backend, checkpoint, make_shards, ranks):
    source = checkpoint("llama")
    non_member_error, *member_results = ranks(3, backend).run(
        compare_in_subgroup, source, make_shards(source, 2), make_shards(source, 3), device
    )
    assert_matches_reference(member_results)
    assert "not a member" in non_member_error


def test_execution_path_is_logged(checkpoint, make_shards, caplog):
    with caplog.at_level(logging.INFO, "shardkit"):
        shardkit.load(make_shards(checkpoint("llama"), 1), device="cpu")
    assert "on the TP layers" in caplog.text
