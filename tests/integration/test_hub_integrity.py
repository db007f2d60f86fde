"""A conversion commits only a complete repository whose bytes match the Hub's SHA-256."""

import json
import os
import random
import re
import resource
import shutil
import threading
import zipfile

import pytest
import torch
from huggingface_hub import HfApi
from safetensors.torch import load_file, save
from transformers import AutoModelForCausalLM

import shardkit
from shardkit import ShardkitError
from shardkit.shards.writer.staging import Staging
from shardkit.tensors import download_buffer
from tests.utils.files import list_part_names, read_directory
from tests.utils.models import build_model

REPO = "org/model"
WEIGHTS = "model.safetensors"
WRITERS = [shardkit.convert, shardkit.export]


def zero_range(data, start, length=65_536):
    return data[:start] + bytes(length) + data[start + length :]


def shuffle_into_files(directory, file_count):
    """Return the files of `directory`, with its tensors shuffled into `file_count` files."""
    files = read_directory(directory)
    del files[WEIGHTS]
    tensors = load_file(directory / WEIGHTS)
    keys = random.Random(0).sample(sorted(tensors), len(tensors))
    weight_map = {key: f"model-{index % file_count}.safetensors" for index, key in enumerate(keys)}
    for name in set(weight_map.values()):
        files[name] = save({key: tensors[key] for key in keys if weight_map[key] == name})
    return files | {f"{WEIGHTS}.index.json": json.dumps({"weight_map": weight_map}).encode()}


def count_weight_bytes(files):
    return sum(len(data) for name, data in files.items() if name.endswith(".safetensors"))


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("subfolder", [None, "inner"])
def test_corrupt_download_is_neither_committed_nor_reused(
    write, subfolder, hub, source, tmp_path, monkeypatch
):
    monkeypatch.setattr(download_buffer, "REQUEST_BYTES", 20_000)
    prefix = f"{subfolder}/" if subfolder else ""
    files = {prefix + name: data for name, data in read_directory(source).items()}
    hub.add(REPO, files)
    hub.corrupted[prefix + WEIGHTS] = zero_range(files[prefix + WEIGHTS], 100_000)
    with pytest.raises(ShardkitError, match=re.escape(f"{prefix}{WEIGHTS} from {REPO} is corrupt")):
        write(REPO, tmp_path / "out", 2, subfolder=subfolder)
    assert not (tmp_path / "out").exists()
    hub.corrupted.clear()
    write(REPO, tmp_path / "out", 2, subfolder=subfolder)
    write(source, tmp_path / "expected", 2)
    actual, expected = (
        {
            name: data
            for name, data in read_directory(tmp_path / directory_name).items()
            if "safetensors" in name
        }
        for directory_name in ("out", "expected")
    )
    assert actual == expected


def test_interrupted_run_discards_parts_from_unverified_bytes(
    hub, source, shards, tmp_path, monkeypatch
):
    monkeypatch.setattr(download_buffer, "REQUEST_BYTES", 20_000)
    # The file ends with bytes that no rank reads, so every part is written before they arrive.
    tensors = load_file(source / WEIGHTS) | {"model.rotary_emb.inv_freq": torch.ones(6_000)}
    data = save(tensors)
    hub.add(REPO, read_directory(source) | {WEIGHTS: data})
    hub.corrupted[WEIGHTS] = zero_range(data, 100_000)
    written_counts = []
    interrupted = threading.Event()

    def interrupt(count, total):
        written_counts.append(count)
        if sum(written_counts) == total:
            interrupted.set()
            raise KeyboardInterrupt

    verify_file = download_buffer.DownloadBuffer._verify_file
    monkeypatch.setattr(
        download_buffer.DownloadBuffer,
        "_verify_file",
        lambda *args: interrupted.wait(120) and verify_file(*args),
    )
    with pytest.raises((KeyboardInterrupt, ShardkitError)):
        shardkit.convert(REPO, tmp_path / "out", 2, progress=interrupt)
    assert interrupted.is_set()
    hub.corrupted.clear()
    shardkit.convert(REPO, tmp_path / "out", 2)
    assert list_part_names(tmp_path / "out") == list_part_names(shards)


def test_resumed_run_downloads_and_verifies_only_missing_ranges(
    hub, source, shards, tmp_path, monkeypatch
):
    files = shuffle_into_files(source, 3)
    hub.add(REPO, files)
    mark_finished = Staging.mark_finished

    def interrupt(staging, name, record):
        if name.startswith("shared"):
            raise KeyboardInterrupt
        mark_finished(staging, name, record)

    monkeypatch.setattr("shardkit.shards.writer.block_writer.MAX_THREADS", 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Staging, "mark_finished", interrupt)
        shardkit.convert(REPO, tmp_path / "out", 2)
    norm = load_file(source / WEIGHTS)["model.norm.weight"].numpy().tobytes()
    hub.corrupted = {name: data.replace(norm, bytes(len(norm))) for name, data in files.items()}
    with pytest.raises(ShardkitError, match="differ from an earlier"):
        shardkit.convert(REPO, tmp_path / "out", 2)
    hub.corrupted.clear()
    hub.sent.clear()
    shardkit.convert(REPO, tmp_path / "out", 2)
    assert list_part_names(tmp_path / "out") == list_part_names(shards)
    assert hub.count_weight_bytes_sent() < 0.05 * count_weight_bytes(files)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("access", ["online", "offline", "directory"])
def test_corrupt_cached_weights_are_rejected(write, access, hub, source, tmp_path):
    hub.add(REPO, read_directory(source))
    hub.corrupted[WEIGHTS] = zero_range((source / WEIGHTS).read_bytes(), 100_000)
    snapshot = HfApi().snapshot_download(REPO)
    hub.corrupted.clear()
    hub.fault = lambda *_: 503 if access == "offline" else None
    location = snapshot if access == "directory" else REPO
    with pytest.raises(ShardkitError, match="has SHA-256") as caught:
        write(location, tmp_path / "out", 2)
    assert f"hf download {REPO} {WEIGHTS}" in str(caught.value)
    hub.fault = lambda *_: None
    HfApi().hf_hub_download(REPO, WEIGHTS, force_download=True)
    write(location, tmp_path / "out", 2)


def test_full_file_download_is_verified(hub, source, tmp_path):
    """A compressed archive has no offsets to stream from, so it is downloaded to the cache."""
    torch.save(load_file(source / WEIGHTS), tmp_path / "stored.bin")
    (source / WEIGHTS).unlink()
    with (
        zipfile.ZipFile(tmp_path / "stored.bin") as stored,
        zipfile.ZipFile(source / "pytorch_model.bin", "w", zipfile.ZIP_DEFLATED) as compressed,
    ):
        for name in stored.namelist():
            compressed.writestr(name, stored.read(name))
    files = read_directory(source)
    hub.add(REPO, files)
    modification_date_offset = 12
    hub.corrupted["pytorch_model.bin"] = zero_range(
        files["pytorch_model.bin"], modification_date_offset, 2
    )
    with pytest.raises(ShardkitError, match="has SHA-256"):
        shardkit.convert(REPO, tmp_path / "out", 2)


def test_request_count_is_independent_of_expert_count(hub, checkpoint, make_shards, tmp_path):
    source = checkpoint("qwen3_moe", num_experts=128, mlp_only_layers=None, num_hidden_layers=2)
    assert len(load_file(source / WEIGHTS)) > 780
    hub.add(REPO, read_directory(source))
    shardkit.convert(REPO, tmp_path / "out", 2)
    assert list_part_names(tmp_path / "out") == list_part_names(make_shards(source, 2))
    assert hub.count_weight_bytes_sent() == (source / WEIGHTS).stat().st_size
    # A lookup and a listing, HEAD and GET for two configs, two for the header, one for data.
    assert sum(REPO in path for _, path in hub.requests) == 9


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_download_buffer_is_bounded_for_any_tensor_order(
    name, hub, make_shards, tmp_path, monkeypatch
):
    monkeypatch.setattr(download_buffer, "REQUEST_BYTES", 30_000)
    monkeypatch.setattr(download_buffer, "PREFETCH_BYTES", 60_000)
    monkeypatch.setattr("shardkit.shards.writer.block_writer.MAX_THREADS", 2)
    build_model(name, num_hidden_layers=16 if name == "llama" else 3).save_pretrained(
        tmp_path / "source"
    )
    files = shuffle_into_files(tmp_path / "source", 2)
    hub.add(REPO, files)
    buffer_sizes = []
    on_read = download_buffer.DownloadBuffer._record_read

    def record_buffer_size(self, *args):
        with self._condition:
            buffer_sizes.append(sum(path.stat().st_size for path in self._directory.iterdir()))
        on_read(self, *args)

    monkeypatch.setattr(download_buffer.DownloadBuffer, "_record_read", record_buffer_size)
    shardkit.convert(REPO, tmp_path / "out", 3)
    assert list_part_names(tmp_path / "out") == list_part_names(make_shards(tmp_path / "source", 3))
    assert hub.count_weight_bytes_sent() == count_weight_bytes(files) > 2_000_000
    shardkit.verify(tmp_path / "out", against=REPO)
    assert max(buffer_sizes) < 250_000


def test_verify_against_hub_detects_changed_values(hub, source, shards):
    files = read_directory(source)
    hub.add(REPO, files | {WEIGHTS: zero_range(files[WEIGHTS], 100_000, 4)})
    with pytest.raises(ShardkitError, match="differs from the source"):
        shardkit.verify(shards, against=REPO)


@pytest.fixture
def repository_files(hub, source, checkpoint_with_tokenizer):
    """Add a repository with a tokenizer and a license to `hub`, and return its files."""
    tokenizer = {
        name: data
        for name, data in read_directory(checkpoint_with_tokenizer).items()
        if "tokenizer" in name
    }
    files = read_directory(source) | tokenizer | {"LICENSE": b"terms", "onnx/model.onnx": b"unused"}
    hub.add(REPO, files)
    return files


def test_outage_after_the_listing_does_not_fall_back_to_the_cache(hub, repository_files, tmp_path):
    AutoModelForCausalLM.from_pretrained(REPO)
    hub.fault = lambda *_: 503 if len(hub.requests) > 2 else None
    for write in WRITERS:
        hub.requests.clear()
        with pytest.raises(ShardkitError, match=r"Cannot download .* server error \(503\)"):
            write(REPO, tmp_path / "out", 2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("outage", ["503", "offline"])
def test_partial_cache_without_listing_is_rejected(
    outage, hub, repository_files, shards, tmp_path, monkeypatch
):
    AutoModelForCausalLM.from_pretrained(REPO)
    (snapshot,) = (tmp_path / "cache").glob("*/snapshots/*")
    hub.fault = lambda *_: 503
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", outage == "offline")
    for write in WRITERS:
        with pytest.raises(ShardkitError, match="has no file listing") as caught:
            write(REPO, tmp_path / "out", 2)
        assert f"pass {snapshot} as the source" in str(caught.value)
    with pytest.raises(ShardkitError, match="has no file listing"):
        shardkit.verify(shards, against=REPO)
    assert not (tmp_path / "out").exists()
    shardkit.convert(snapshot, tmp_path / "out", 2)
    assert list_part_names(tmp_path / "out") == list_part_names(shards)


@pytest.mark.parametrize("subfolder", [None, "inner"])
def test_cache_with_listing_converts_offline_only_if_complete(
    subfolder, hub, repository_files, tmp_path
):
    if subfolder:
        subfolder_names = ("config.json", "generation_config.json", WEIGHTS)
        hub.add(
            REPO,
            {
                f"inner/{n}" if n in subfolder_names else n: data
                for n, data in repository_files.items()
            },
        )
    shardkit.convert(REPO, tmp_path / "expected", 2, subfolder=subfolder)
    shutil.rmtree(tmp_path / "cache")
    HfApi().snapshot_download(REPO, ignore_patterns=["onnx/*", "LICENSE"])
    hub.fault = lambda *_: 503
    with pytest.raises(ShardkitError, match=re.escape("lacks LICENSE.")):
        shardkit.convert(REPO, tmp_path / "out", 2, subfolder=subfolder)
    hub.fault = lambda *_: None
    HfApi().hf_hub_download(REPO, "LICENSE")
    hub.fault = lambda *_: 503
    shardkit.convert(REPO, tmp_path / "out", 2, subfolder=subfolder)
    assert read_directory(tmp_path / "out") == read_directory(tmp_path / "expected")


def test_part_count_can_exceed_file_descriptor_limit(hub, checkpoint, make_shards, tmp_path):
    sizes = {"num_attention_heads": 128, "num_key_value_heads": 128, "intermediate_size": 128}
    source = checkpoint("llama", hidden_size=256, num_hidden_layers=1, **sizes)
    hub.add("org/model", read_directory(source))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    descriptor_count = len(os.listdir("/proc/self/fd"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * descriptor_count + 160, limits[1]))
    try:
        # A streamed conversion writes to every rank's part until the last tensor arrives.
        shardkit.convert("org/model", tmp_path / "out", 128)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    shardkit.verify(tmp_path / "out", against=source)
