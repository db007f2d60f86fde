"""Streaming conversion from a Hub repository."""

import itertools
import re
import shutil
import threading
import traceback

import pytest
import torch
from huggingface_hub import HfApi
from safetensors.torch import load_file

import shardkit
from shardkit import ShardkitError
from shardkit.tensors import download_buffer
from tests.utils.fake_hub import TOKEN
from tests.utils.files import list_part_names, read_directory
from tests.utils.models import build_model

REPO = "org/model"


@pytest.fixture(autouse=True)
def small_download_buffer(monkeypatch):
    monkeypatch.setattr(download_buffer, "REQUEST_BYTES", 20_000)
    monkeypatch.setattr(download_buffer, "PREFETCH_BYTES", 100_000)


def count_weight_bytes(directory):
    return sum(path.stat().st_size for path in directory.glob("*model*"))


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("name", ["llama-gqa-tied", "gpt2", "mixtral", "falcon-40b"])
def test_streamed_parts_match_local_and_each_byte_is_downloaded_once(
    name, tp, hub, checkpoint, make_shards, tmp_path
):
    commit = hub.add(REPO, read_directory(checkpoint(name)))
    summary = shardkit.convert(REPO, tmp_path / "out", tp)
    assert (summary.source, summary.commit) == (REPO, commit)
    assert list_part_names(tmp_path / "out") == list_part_names(make_shards(checkpoint(name), tp))
    assert 0.99 < hub.count_weight_bytes_sent() / count_weight_bytes(checkpoint(name)) < 1.001
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_bin_file_is_streamed_with_range_requests(
    hub, checkpoint, make_shards, tmp_path, monkeypatch
):
    monkeypatch.setattr(download_buffer, "REQUEST_BYTES", 1_000_000)
    source = shutil.copytree(checkpoint("llama", vocab_size=30_011), tmp_path / "source")
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    expected = list_part_names(make_shards(checkpoint("llama", vocab_size=30_011), 2))
    (source / "model.safetensors").unlink()
    hub.add(REPO, read_directory(source))
    shardkit.convert(REPO, tmp_path / "out", 2)
    assert list_part_names(tmp_path / "out") == expected
    assert hub.count_weight_bytes_sent() < 1.02 * count_weight_bytes(source)


def test_verify_against_the_hub_streams_the_recorded_commit(hub, source, checkpoint, tmp_path):
    hub.add(REPO, read_directory(source))
    shardkit.convert(REPO, tmp_path / "out", 3)
    hub.add(REPO, read_directory(checkpoint("gpt2")))
    hub.sent.clear()
    shardkit.verify(tmp_path / "out", against=REPO)
    assert 0.99 < hub.count_weight_bytes_sent() / count_weight_bytes(source) < 1.001
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_dry_run_downloads_only_headers(hub, source, tmp_path):
    hub.add(REPO, read_directory(source) | {"pytorch_model.bin": b"unused"})
    assert shardkit.convert(REPO, tmp_path / "out", 2, dry_run=True).tp == 2
    assert hub.count_weight_bytes_sent() < 4096 and "pytorch_model.bin" not in dict(hub.sent)


def test_cached_files_are_not_downloaded_again(hub, source, tmp_path):
    hub.add(REPO, read_directory(source))
    HfApi().hf_hub_download(REPO, "model.safetensors")
    hub.sent.clear()
    shardkit.convert(REPO, tmp_path / "out", 2)
    assert hub.count_weight_bytes_sent() == 0


def test_subfolder_and_revision_select_the_source(hub, source, shards, tmp_path):
    first_commit = hub.add(
        REPO, {f"inner/{name}": data for name, data in read_directory(source).items()}
    )
    hub.add(REPO, {"README.md": b""})
    shardkit.convert(REPO, tmp_path / "out", 2, revision=first_commit, subfolder="inner")
    assert list_part_names(tmp_path / "out") == list_part_names(shards)


def test_commit_is_pinned_at_start(hub, source, shards, checkpoint, tmp_path):
    first_commit = hub.add(REPO, read_directory(source))
    newer_files = read_directory(checkpoint("gpt2"))
    hub.fault = lambda _, path: (
        None if "/tree/" not in path else hub.add(REPO, newer_files) and None
    )
    assert (
        shardkit.convert(REPO, tmp_path / "out", 2).commit == first_commit != hub.repos[REPO].head
    )
    assert list_part_names(tmp_path / "out") == list_part_names(shards)


def test_download_buffer_is_bounded_and_writes_overlap_downloads(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(download_buffer, "REQUEST_BYTES", 500_000)
    monkeypatch.setattr(download_buffer, "PREFETCH_BYTES", 2_000_000)
    monkeypatch.setattr("shardkit.shards.writer.block_writer.MAX_THREADS", 2)
    model = build_model("llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=8)
    model.save_pretrained(tmp_path / "source", max_shard_size="10MB")
    hub.add(REPO, read_directory(tmp_path / "source"))
    total_bytes = count_weight_bytes(tmp_path / "source")
    buffer_sizes = []
    downloaded_sizes = []
    lock = threading.Lock()

    def record_sizes(*_):
        with lock:
            chunks = list((tmp_path / "out" / ".shardkit-staging" / "window").iterdir())
            buffer_sizes.append(len(chunks) * download_buffer.REQUEST_BYTES)
            downloaded_sizes.append(hub.count_weight_bytes_sent())

    shardkit.convert(REPO, tmp_path / "out", 2, progress=record_sizes)
    assert (
        total_bytes > 130e6
        and max(buffer_sizes) < 0.2 * total_bytes
        and downloaded_sizes[0] < 0.2 * total_bytes
    )
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("fault", [429, 503, "drop", "truncate"])
def test_transient_errors_are_retried(fault, hub, source, shards, tmp_path):
    hub.add(REPO, read_directory(source))
    request_counter = itertools.count()
    hub.fault = lambda _, path: (
        fault if "safetensors" in path and next(request_counter) % 7 == 2 else None
    )
    shardkit.convert(REPO, tmp_path / "out", 2)
    assert list_part_names(tmp_path / "out") == list_part_names(shards)


@pytest.mark.parametrize(
    ("path_fragment", "fault", "message"),
    [
        ("/api/", 429, "limiting your requests (429)"),
        ("/api/", 500, "server error (500)"),
        ("/api/", "drop", "reach the Hub"),
        ("safetensors", 503, "server error (503)"),
        ("safetensors", "drop", "Cannot read model.safetensors"),
        ("safetensors", "truncate", "connection was interrupted"),
        ("safetensors", "no-range", "ignored a range request"),
    ],
)
def test_persistent_errors_are_reported(path_fragment, fault, message, hub, source, tmp_path):
    hub.add(REPO, read_directory(source))
    hub.fault = lambda _, path: fault if path_fragment in path else None
    with pytest.raises(ShardkitError, match=re.escape(message)):
        shardkit.convert(REPO, tmp_path / "out", 2)
    assert not (tmp_path / "out").exists()


def test_error_during_weight_download_commits_nothing(hub, source, tmp_path):
    hub.add(REPO, read_directory(source))
    hub.fault = lambda *_: 500 if hub.count_weight_bytes_sent() > 300_000 else None
    with pytest.raises(ShardkitError, match=re.escape("(500)")):
        shardkit.convert(REPO, tmp_path / "out", 2)
    assert not (tmp_path / "out" / "shardkit.json").exists()


def test_missing_or_gated_repository_is_reported(hub, source, tmp_path):
    with pytest.raises(ShardkitError, match="neither a directory nor"):
        shardkit.convert(REPO, tmp_path / "out", 2)
    hub.add(REPO, read_directory(source))
    with pytest.raises(ShardkitError, match="no such revision"):
        shardkit.convert(REPO, tmp_path / "out", 2, revision="x")
    hub.repos[REPO].gated = True
    with pytest.raises(ShardkitError, match="is gated"):
        shardkit.convert(REPO, tmp_path / "out", 2)


@pytest.mark.parametrize("token", [f"{TOKEN}Wrong", f"{TOKEN}\x7f\x0b broken"])
def test_invalid_token_is_never_logged(token, hub, source, tmp_path, monkeypatch, caplog):
    hub.add(REPO, read_directory(source))
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(ShardkitError, match="token") as caught:
        shardkit.convert(REPO, tmp_path / "out", 2)
    assert TOKEN not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.hub
def test_real_repository_streams_with_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(download_buffer, "REQUEST_BYTES", 16 << 20)
    monkeypatch.setattr(download_buffer, "PREFETCH_BYTES", 64 << 20)
    repo = "EleutherAI/pythia-70m"
    snapshot = HfApi().snapshot_download(
        repo, allow_patterns=["*.json", "*.md", "model.safetensors"]
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    shardkit.convert(repo, tmp_path / "out", 3)
    shardkit.convert(snapshot, tmp_path / "expected", 3)
    assert read_directory(tmp_path / "out") == read_directory(tmp_path / "expected")
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    shutil.rmtree(tmp_path)
