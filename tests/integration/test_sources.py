"""Real-world checkpoint layouts give the same shards as a clean checkpoint, or an error."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

import shardkit
from shardkit import ShardkitError
from tests.utils.files import edit_config, edit_weights, list_part_names
from tests.utils.models import load_reference_model
from tests.utils.reference import assert_matches_reference, compare_with_reference

SAFETENSORS_FILE = "model.safetensors"
BIN_FILE = "pytorch_model.bin"
LEGACY_FORMAT = {"_use_new_zipfile_serialization": False}
EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
UP_PROJ = "model.layers.1.mlp.up_proj.weight"
EXPERT = "model.layers.1.block_sparse_moe.experts.{}.w1.weight"


def pop_weights(directory):
    weights = {
        key: tensor.clone() for key, tensor in load_file(directory / SAFETENSORS_FILE).items()
    }
    (directory / SAFETENSORS_FILE).unlink()
    return weights


def perturb_weights(weights):
    return {key: tensor + 1 for key, tensor in weights.items()}


def write_indexed(directory, weights, name=SAFETENSORS_FILE, extra=None):
    """Write `weights` round-robin to three files, with an index."""
    save = torch.save if name == BIN_FILE else save_file
    stem, suffix = name.split(".")
    weight_map = {key: f"{stem}-{i % 3}.{suffix}" for i, key in enumerate(sorted(weights))}
    for file in set(weight_map.values()):
        save(
            (extra or {}) | {k: weights[k] for k in weights if weight_map[k] == file},
            directory / file,
        )
    (directory / f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_index_with_subdirectories(directory):
    weights = pop_weights(directory)
    paths = ["./a.safetensors", "x/y/b.safetensors", "x//c.safetensors"]
    weight_map = {key: paths[index % 3] for index, key in enumerate(weights)}
    (directory / "x/y").mkdir(parents=True)
    for path in paths:
        save_file({k: t for k, t in weights.items() if weight_map[k] == path}, directory / path)
    (directory / f"{SAFETENSORS_FILE}.index.json").write_text(
        json.dumps({"weight_map": weight_map})
    )


def write_index_with_wrong_entries(directory):
    write_indexed(directory, pop_weights(directory))
    path = directory / f"{SAFETENSORS_FILE}.index.json"
    weight_map = json.loads(path.read_text())["weight_map"]
    other_file = next(file for file in weight_map.values() if file != weight_map[UP_PROJ])
    weight_map |= {UP_PROJ: other_file, "model.rotary_emb.inv_freq": other_file}
    path.write_text(json.dumps({"weight_map": weight_map}))


def save_as_views(directory, **options):
    """Save the weights as transposed views of one storage, at a nonzero offset."""
    weights = pop_weights(directory)
    storage = torch.cat([torch.ones(3), *(t.t().flatten() for t in weights.values())])
    slices = storage[3:].split([tensor.numel() for tensor in weights.values()])
    views = {k: p.view(weights[k].t().shape).t() for k, p in zip(weights, slices, strict=True)}
    torch.save(views, directory / BIN_FILE, **options)


def save_compressed_bin(directory):
    torch.save(pop_weights(directory), directory / "uncompressed")
    with (
        zipfile.ZipFile(directory / "uncompressed") as uncompressed,
        zipfile.ZipFile(directory / BIN_FILE, "w", zipfile.ZIP_DEFLATED) as compressed,
    ):
        for name in uncompressed.namelist():
            compressed.writestr(name, uncompressed.read(name))


def replace_with_symlinks(directory):
    (directory.parent / "blobs").mkdir()
    for index, file in enumerate(sorted(directory.iterdir())):
        file.rename(directory.parent / "blobs" / str(index))
        file.symlink_to(f"../blobs/{index}")


def add_stale_copies(directory):
    weights = pop_weights(directory)
    write_indexed(directory, weights, extra={UP_PROJ: weights[UP_PROJ] + 1})


def add_other_formats(directory):
    weights = pop_weights(directory)
    write_indexed(directory, weights)
    torch.save(perturb_weights(weights), directory / BIN_FILE)
    save_file(perturb_weights(weights), directory / "consolidated.safetensors")


def name_weights_in_config(directory):
    weights = pop_weights(directory)
    save_file(weights, directory / "custom.safetensors")
    save_file(perturb_weights(weights), directory / SAFETENSORS_FILE)
    edit_config(directory, transformers_weights="custom.safetensors")


def fuse_experts(directory):
    save_file(
        {k: t.clone() for k, t in load_reference_model(directory).state_dict().items()},
        directory / "fused",
    )
    (directory / "fused").replace(directory / SAFETENSORS_FILE)


def rename_keys(change):
    return lambda directory: edit_weights(directory, lambda w: {change(k): t for k, t in w.items()})


def add_tensors(tensors):
    return lambda directory: edit_weights(directory, lambda weights: weights | tensors(weights))


EQUIVALENT_SOURCES = {
    "sharded": ("qwen2", lambda path: write_indexed(path, pop_weights(path))),
    "bin": ("llama", lambda path: torch.save(pop_weights(path), path / BIN_FILE)),
    "sharded bin": ("mixtral", lambda path: write_indexed(path, pop_weights(path), BIN_FILE)),
    "legacy bin": (
        "gpt2",
        lambda path: torch.save(pop_weights(path), path / BIN_FILE, **LEGACY_FORMAT),
    ),
    "legacy bin of views": ("llama", lambda path: save_as_views(path, **LEGACY_FORMAT)),
    "bin of views": ("llama", save_as_views),
    "compressed bin": ("llama", save_compressed_bin),
    "symlinks": ("llama", replace_with_symlinks),
    "stale copies": ("llama", add_stale_copies),
    "other formats": ("llama", add_other_formats),
    "named weights": ("llama", name_weights_in_config),
    "compiled model": ("llama", rename_keys(lambda key: f"_orig_mod.{key}")),
    "compiled DDP model": ("mixtral", rename_keys(lambda key: f"module._orig_mod.{key}")),
    "index with subdirectories": ("llama", write_index_with_subdirectories),
    "index with unused and wrong entries": ("llama", write_index_with_wrong_entries),
    "unused counts in the config": (
        "llama",
        lambda path: edit_config(
            path, num_train_tokens=10**12, n_layer=10**6, task_specific_params={"players": 5000}
        ),
    ),
    "stale quantization_config": (
        "llama",
        lambda path: edit_config(path, quantization_config={"quant_method": "fp8"}),
    ),
    "no prefix": ("gpt2", rename_keys(lambda key: key.removeprefix("transformer."))),
    "old norm names": ("bert", rename_keys(lambda key: key.replace("Norm.weight", "Norm.gamma"))),
    "stale buffers": (
        "gpt_neox",
        add_tensors(
            lambda _: {
                "gpt_neox.layers.0.attention.bias": torch.ones(4, 4, dtype=torch.bool),
                "gpt_neox.layers.0.attention.masked_bias": torch.tensor(-1e9),
                "gpt_neox.layers.0.attention.rotary_emb.inv_freq": torch.ones(2),
            }
        ),
    ),
    "tie stored twice": ("llama-gqa-tied", add_tensors(lambda w: {LM_HEAD: w[EMBEDDING].clone()})),
    "tie stored as the head": (
        "llama-gqa-tied",
        rename_keys(lambda k: LM_HEAD if k == EMBEDDING else k),
    ),
    "tie stored as the decoder's": (
        "t5",
        rename_keys(lambda key: key.replace("shared", "decoder.embed_tokens")),
    ),
    "fused experts": ("mixtral", fuse_experts),
    "old class name": ("llama", lambda path: edit_config(path, architectures=["LLaMAForCausalLM"])),
    "no class name, seq2seq": ("t5", lambda path: edit_config(path, architectures=None)),
    "no class name, encoder": ("bert", lambda path: edit_config(path, architectures=None)),
    "no class name": ("llama", lambda path: edit_config(path, architectures=None)),
}


@pytest.mark.parametrize("case", EQUIVALENT_SOURCES)
def test_equivalent_source_gives_identical_parts(case, checkpoint, make_shards, tmp_path, caplog):
    name, edit_source = EQUIVALENT_SOURCES[case]
    source = shutil.copytree(checkpoint(name), tmp_path / "modèle 模型")
    edit_source(source)
    shardkit.convert(source, tmp_path / "out", 3)
    assert list_part_names(tmp_path / "out") == list_part_names(make_shards(checkpoint(name), 3))
    assert "has no parameter" not in caplog.text


def test_variant_selects_weight_file(source, shards, tmp_path):
    (source / SAFETENSORS_FILE).rename(source / "model.ema.safetensors")
    with pytest.raises(ShardkitError, match=r"model\.ema\.safetensors.*--variant"):
        shardkit.convert(source, tmp_path / "out", 2)
    shardkit.convert(source, tmp_path / "out", 2, variant="ema")
    assert list_part_names(tmp_path / "out") == list_part_names(shards)


def test_subfolder_inherits_top_level_tokenizer_and_license(source, shards, tmp_path):
    for name in ("merges.txt", "LICENSE", "generation_config.json"):
        (tmp_path / name).write_text("top")
    shardkit.convert(tmp_path, tmp_path / "out", 2, subfolder="source")
    assert list_part_names(tmp_path / "out") == list_part_names(shards)
    top_level_files = {
        path.name
        for path in (tmp_path / "out").glob("*")
        if path.is_file() and path.read_text() == "top"
    }
    assert top_level_files == {"merges.txt", "LICENSE"}


def test_tied_weights_with_different_values_are_untied(source, tmp_path, ranks):
    edit_config(source, tie_word_embeddings=True)
    shardkit.convert(source, tmp_path / "out", 2)
    assert_matches_reference(ranks(2).run(compare_with_reference, source, tmp_path / "out"))


def test_transformers_4_config_matches_reference(source, tmp_path, ranks):
    config = json.loads((source / "config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (source / "config.json").write_text(json.dumps(config, indent=2), newline="\r\n")
    shardkit.convert(source, tmp_path / "out", 2)
    assert_matches_reference(ranks(2).run(compare_with_reference, source, tmp_path / "out"))


def test_unused_tensor_is_reported_and_preserved(source, tmp_path, caplog):
    add_tensors(lambda _: {"value_head.weight": torch.arange(4.0)})(source)
    shardkit.convert(source, tmp_path / "out", 2)
    assert "has no parameter for value_head.weight" in caplog.text
    (part,) = (tmp_path / "out" / "unused").iterdir()
    assert load_file(part)["value_head.weight"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("name", "dtype", "float32_suffix"),
    [("t5", "float16", ".wo.weight"), ("deepseek_v3", "bfloat16", "e_score_correction_bias")],
)
def test_keep_in_fp32_modules_stay_float32(name, dtype, float32_suffix, checkpoint, make_shards):
    reference = load_reference_model(checkpoint(name), getattr(torch, dtype)).state_dict()
    assert {t.dtype for key, t in reference.items() if key.endswith(float32_suffix)} == {
        torch.float32
    }
    cast_first = shardkit.open_shard(make_shards(checkpoint(name), 1, dtype))
    cast_on_load = shardkit.load(make_shards(checkpoint(name), 1), dtype=dtype, device="cpu")
    for tensors in (cast_first, cast_on_load.module.state_dict()):
        assert {k: t.dtype for k, t in tensors.items()} == {
            k: t.dtype for k, t in reference.items()
        }


class NotATensor:
    pass


def write_index_pointing_to(file):
    def edit_source(directory):
        (directory / SAFETENSORS_FILE).rename(directory.parent / "outside.safetensors")
        (directory / f"{SAFETENSORS_FILE}.index.json").write_text(
            json.dumps({"weight_map": {UP_PROJ: file}})
        )

    return edit_source


def replace_with_file(name):
    def edit_source(directory):
        shutil.rmtree(directory)
        directory.mkdir()
        (directory / name).write_text("{}")

    return edit_source


def save_truncated_bin(directory, **options):
    torch.save(pop_weights(directory), directory / BIN_FILE, **options)
    os.truncate(directory / BIN_FILE, 5000)


LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"
INVALID_SOURCES = {
    "missing file": ("llama", write_index_pointing_to("gone.safetensors"), "gone.safetensors"),
    "escaping index": (
        "llama",
        write_index_pointing_to("../outside.safetensors"),
        "outside.safetensors",
    ),
    "truncated": (
        "llama",
        lambda path: os.truncate(path / SAFETENSORS_FILE, 9000),
        f"{SAFETENSORS_FILE} is corrupt",
    ),
    "truncated bin": ("llama", save_truncated_bin, BIN_FILE),
    "truncated legacy bin": (
        "llama",
        lambda path: save_truncated_bin(path, **LEGACY_FORMAT),
        "is 5,000 bytes",
    ),
    "objects in a legacy bin": (
        "llama",
        lambda path: torch.save(
            pop_weights(path) | {"x": NotATensor()}, path / BIN_FILE, **LEGACY_FORMAT
        ),
        "Python objects",
    ),
    "lfs pointer": (
        "llama",
        lambda path: (path / SAFETENSORS_FILE).write_text(LFS_POINTER),
        "git lfs pull",
    ),
    "pickled objects": (
        "llama",
        lambda path: torch.save(pop_weights(path) | {"x": NotATensor()}, path / BIN_FILE),
        "does not unpickle",
    ),
    "training state": (
        "llama",
        lambda path: torch.save({"model": pop_weights(path)}, path / BIN_FILE),
        "not a state dict",
    ),
    "adapter": ("llama", replace_with_file("adapter_config.json"), "adapter_config.json"),
    "gguf": ("llama", replace_with_file("model.Q4_K_M.gguf"), "GGUF is llama.cpp's"),
    "integer weights": (
        "llama",
        add_tensors(lambda w: {UP_PROJ: w[UP_PROJ].to(torch.int8)}),
        f"{UP_PROJ} is int8",
    ),
    "both prefixes": (
        "llama",
        add_tensors(lambda w: {UP_PROJ.removeprefix("model."): w[UP_PROJ] + 1}),
        f"{UP_PROJ} twice",
    ),
    "unknown prefix": (
        "llama",
        rename_keys(lambda key: f"student.{key}"),
        "unexpected keys: student",
    ),
    "missing expert": (
        "mixtral",
        lambda path: edit_weights(path, lambda w: w.pop(EXPERT.format(11))),
        "layers.1.mlp.experts.gate_up_proj",
    ),
    "misnumbered expert": (
        "mixtral",
        rename_keys(lambda key: EXPERT.format(12) if key == EXPERT.format(3) else key),
        "expected 3. A tensor is missing",
    ),
}


@pytest.mark.parametrize("case", INVALID_SOURCES)
def test_invalid_source_is_rejected_with_cause(case, checkpoint, tmp_path):
    name, edit_source, message = INVALID_SOURCES[case]
    source = shutil.copytree(checkpoint(name), tmp_path / "source")
    edit_source(source)
    with pytest.raises(ShardkitError, match=message):
        shardkit.convert(source, tmp_path / "out", 2)
    assert not (tmp_path / "out").exists()


@pytest.mark.hub
def test_cached_hub_model_converts_offline(tmp_path):
    repo = "EleutherAI/pythia-70m"
    online = tmp_path / "online"
    offline = tmp_path / "offline"
    shardkit.convert(repo, online, 2, dtype="float32")
    snapshot_download(repo, allow_patterns=["*.json", "*.md", "model.safetensors"])
    command = [sys.executable, "-m", "shardkit", "convert", repo, offline, "--tp=2"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([*command, "--dtype=float32"], env=environment, check=True, capture_output=True)
    assert list_part_names(offline) == list_part_names(online)
    assert shardkit.inspect(offline) == shardkit.inspect(online)
    shutil.rmtree(tmp_path)


@pytest.mark.hub
def test_sentence_transformers_model_from_hub_round_trips(tmp_path):
    repo_id = "sentence-transformers/all-MiniLM-L6-v2"
    shardkit.convert(repo_id, tmp_path / "out", 2)
    merged = shardkit.merge(tmp_path / "out", tmp_path / "merged")
    assert json.loads((merged / "1_Pooling/config.json").read_text())["pooling_mode_mean_tokens"]
    assert (merged / "modules.json").exists() and (merged / "sentence_bert_config.json").exists()
    inputs = AutoTokenizer.from_pretrained(merged)("one sentence", return_tensors="pt")
    actual, expected = (
        AutoModel.from_pretrained(location)(**inputs)[0] for location in (merged, repo_id)
    )
    assert torch.equal(actual, expected)
    shutil.rmtree(tmp_path)
