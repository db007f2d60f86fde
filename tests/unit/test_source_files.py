"""A source's tokenizer, generation config and sentence-transformers modules."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, BertTokenizer, ByT5Tokenizer

import shardkit
from shardkit import ShardkitError
from shardkit.model.generation import load_tokenizer
from tests.utils.files import edit_config, read_directory


def add_modules(source):
    """Add sentence-transformers files to `source`; return those that must be preserved."""
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize", "../secret")]
    files = {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": 8},
        "config_sentence_transformers.json": {"prompts": {}},
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "2_Dense/config.json": {"out_features": 2},
        "../secret/config.json": {},
    }
    for name, fields in files.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(json.dumps(fields))
    save_file({"linear.weight": torch.ones(2, 96)}, source / "2_Dense/model.safetensors")
    names = {*files, "2_Dense/model.safetensors"} - {"../secret/config.json"}
    preserved = {name: (source / name).read_bytes() for name in names}
    for name in ("2_Dense/pytorch_model.bin", "2_Dense/optimizer.pt"):
        (source / name).touch()
    return preserved


def test_merge_preserves_sentence_transformers_modules(source, tmp_path):
    original = set(read_directory(source))
    expected = add_modules(source)
    shardkit.convert(source, tmp_path / "out", 2)
    shardkit.verify(tmp_path / "out", against=source)
    merged = read_directory(shardkit.merge(tmp_path / "out", tmp_path / "merged"))
    assert {name: data for name, data in merged.items() if name not in original} == expected
    (source / "1_Pooling/config.json").write_text("{}")
    with pytest.raises(ShardkitError, match=re.escape("1_Pooling/config.json differs")):
        shardkit.verify(tmp_path / "out", against=source)


def test_shards_without_module_files_verify_with_a_warning(source, shards, caplog):
    add_modules(source)
    shardkit.verify(shards, against=source)
    assert "The shards lack 1_Pooling/config.json" in caplog.text
    (source / "LICENSE").write_text("MIT")
    with pytest.raises(ShardkitError, match="LICENSE is missing"):
        shardkit.verify(shards, against=source)


def test_malformed_generation_config_falls_back_to_config_json(source, tmp_path, caplog):
    edit_config(source, eos_token_id=7)
    (source / "generation_config.json").write_text('{"eos_token_id": 9,}')
    shardkit.convert(source, tmp_path / "out", 1)
    assert shardkit.load(tmp_path / "out", device="cpu").module.generation_config.eos_token_id == 7
    assert "generation_config.json is not valid JSON" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_generation_config_with_byte_order_mark_is_loaded(encoding, source):
    (source / "generation_config.json").write_text('{"eos_token_id": 9}', encoding=encoding)
    assert shardkit.load(source, device="cpu").module.generation_config.eos_token_id == 9


def save_versioned_tokenizer(directory):
    vocabulary = {word: index for index, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "hello"])}
    BertTokenizer(vocabulary).save_pretrained(directory)
    (directory / "tokenizer.json").rename(directory / "tokenizer.4.0.0.json")
    path = directory / "tokenizer_config.json"
    fields = json.loads(path.read_text()) | {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}
    path.write_text(json.dumps(fields))


def save_bertweet_tokenizer(directory):
    (directory / "vocab.txt").write_text("he@@ 1\nllo 1\n")
    (directory / "bpe.codes").write_text("h e 1\nl l 1\nll o</w> 1\n")
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "BertweetTokenizer"}')


TOKENIZERS = {
    "no vocabulary file": lambda directory: ByT5Tokenizer().save_pretrained(directory),
    "versioned file": save_versioned_tokenizer,
    "class-specific file": save_bertweet_tokenizer,
}


@pytest.mark.parametrize("case", TOKENIZERS)
def test_shard_tokenizer_matches_source_tokenizer(case, source, tmp_path):
    TOKENIZERS[case](source)
    shardkit.convert(source, tmp_path / "out", 1)
    files = read_directory(tmp_path / "out")
    tokenizer = load_tokenizer(tmp_path / "out", files, trust_remote_code=False)
    assert tokenizer("hello").input_ids == AutoTokenizer.from_pretrained(source)("hello").input_ids
