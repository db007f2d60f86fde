"""Pulling and loading shards from the Hub, with the real client."""

import os
import re
import threading
from unittest import mock

import pytest

import shardkit
from shardkit import ShardkitError
from shardkit.loader.transfer.prefetch import prefetch_blocks, prefetch_rank_files
from shardkit.shards.checksums import BLOCK_BYTES
from shardkit.shards.reader.resolver import resolve_shards
from shardkit.shards.reader.shard_reader import get_block_buffer
from shardkit.tensors.safetensors_layout import DATA_ALIGNMENT
from tests.utils.fake_hub import configure_client
from tests.utils.files import flip_byte, get_part_path, read_directory
from tests.utils.reference import (
    assert_matches_reference,
    compare_with_reference,
    get_load_error,
)

REPO = "org/shards"


@pytest.mark.parametrize("path_fragment", ["/api/models/", "/tree/", "rank-00001"])
def test_transient_error_does_not_return_stale_shards(
    path_fragment, hub, shards, checkpoint, make_shards, tmp_path
):
    shardkit.push(make_shards(checkpoint("gpt2"), 2), REPO)
    shardkit.verify(REPO)
    shardkit.push(shards, REPO)
    errors = iter([503])
    hub.fault = lambda method, path: (
        next(errors, None) if method == "GET" and path_fragment in path else None
    )
    assert read_directory(shardkit.pull(REPO, tmp_path / "out")) == read_directory(shards)


def test_hub_timeout_falls_back_to_cache(hub, shards, monkeypatch, caplog):
    shardkit.push(shards, REPO)
    summary = shardkit.inspect(REPO)
    released = threading.Event()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.fault = lambda *_: "drop" if released.wait(30) else None
    try:
        assert shardkit.inspect(REPO, tp=2) == summary and "is unreachable" in caplog.text
    finally:
        released.set()


def test_cached_shards_work_offline_after_new_commit_and_inspect(hub, checkpoint, make_shards):
    for tp in (2, 3):
        shardkit.push(make_shards(checkpoint("llama"), tp), REPO)
    hub.fault = lambda _, path: None if "rank-" not in path else hub.add(REPO, {}) and None
    head_files = hub.repos[REPO].files
    shardkit.open_shard(REPO, 1, tp=3)
    hub.fault = lambda *_: None
    hub.add(REPO, head_files)
    shardkit.inspect(REPO, tp=2)
    hub.fault = lambda *_: "drop"
    assert shardkit.verify(REPO).ranks == [1]


def test_interrupted_pull_of_other_ranks_is_not_committed(hub, shards, tmp_path):
    shardkit.push(shards, REPO)
    hub.fault = lambda _, path: 403 if "rank-00001" in path else None
    with pytest.raises(ShardkitError, match="403"):
        shardkit.pull(REPO, tmp_path / "out")
    assert shardkit.verify(shardkit.pull(REPO, tmp_path / "out", ranks="0")).ranks == [0]


def call_with_rank_cache(environment, function, *args, **options):
    """Call `function` with a per-rank Hub cache, as if each rank were on a separate host."""
    cache = environment["HF_HUB_CACHE"] + os.environ["RANK"]
    with configure_client(environment | {"HF_HUB_CACHE": cache}):
        return function(*args, **options)


def test_each_rank_downloads_only_its_shard_and_reloads_offline(
    hub, checkpoint, make_shards, ranks, tmp_path
):
    source = checkpoint("llama")
    environment = hub.get_environment(tmp_path / "node")
    for tp in (2, 3):
        shardkit.push(make_shards(source, tp), REPO)
    for offline in "01":
        environment["HF_HUB_OFFLINE"] = offline
        assert_matches_reference(
            ranks(3).run(call_with_rank_cache, environment, compare_with_reference, source, REPO)
        )
        hub.fault = lambda *_: 500
    for rank in range(3):
        parts = (tmp_path / f"node{rank}").rglob("*.safetensors")
        assert {path.parent.name for path in parts} == {f"rank-{rank:05}", "shared"}


def load_with_shared_cache(environment, location):
    """Return this rank's error message, or None."""
    with configure_client(environment):
        return get_load_error(location)


def test_ranks_sharing_a_cache_download_each_file_once(hub, shards, ranks, tmp_path):
    shardkit.push(shards, REPO)
    messages = ranks(2).run(load_with_shared_cache, hub.get_environment(tmp_path / "node"), REPO)
    assert messages == [None, None]
    # Before a part is cached, a rank reads its header by range: its own, and the shared one.
    extra_bytes = hub.count_weight_bytes_sent() - sum(
        path.stat().st_size for path in shards.glob("*/*")
    )
    assert 0 <= extra_bytes <= 4 * DATA_ALIGNMENT


def compare_without_early_prefetch(*args):
    """The prefetch would list the repository, and so update the branch, before rank 0 does."""
    with mock.patch("shardkit.loader.transfer.prefetch._iter_remote_jobs", return_value=[]):
        return compare_with_reference(*args)


def test_ranks_use_one_commit_when_branch_is_updated(hub, checkpoint, make_shards, ranks, tmp_path):
    shardkit.push(make_shards(checkpoint("gpt2"), 2), REPO)
    newer_files = hub.repos[REPO].files
    shardkit.push(make_shards(checkpoint("llama"), 2), REPO)
    hub.fault = lambda _, path: (
        None if "/tree/" not in path else hub.add(REPO, newer_files) and None
    )
    environment = hub.get_environment(tmp_path / "node")
    assert_matches_reference(
        ranks(2).run(
            call_with_rank_cache,
            environment,
            compare_without_early_prefetch,
            checkpoint("llama"),
            REPO,
        )
    )


def test_part_is_transferred_while_the_next_one_downloads(hub, shards):
    shardkit.push(shards, REPO)
    is_transferred = threading.Event()
    with resolve_shards(REPO).fetch([]) as reader:
        parts = reader.open_rank(0)
        hub.fault = lambda _, path: (
            403 if "shared/" in path and not is_transferred.wait(60) else None
        )
        with prefetch_blocks(parts, lambda: None, disk_thread_count=1) as blocks:
            for part, index in blocks:
                block = part.stream_block(index, get_block_buffer(), True, BLOCK_BYTES)
                assert block == (shards / part.name).read_bytes()
                is_transferred.set()
    assert all((reader.root / part.name).is_file() for part in parts)


def test_prefetch_downloads_only_the_parts_of_its_rank(hub, shards, monkeypatch):
    shardkit.push(shards, REPO)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with prefetch_rank_files(REPO, None) as prefetcher:
        prefetcher.wait()
    parts = resolve_shards(REPO).reader.root.glob("*/*.safetensors")
    assert {path.parent.name for path in parts} == {"rank-00001", "shared"}


def test_download_error_on_one_rank_is_raised_on_all(hub, shards, ranks, tmp_path):
    shardkit.push(shards, REPO)
    hub.fault = lambda _, path: 403 if "rank-00001" in path else None
    environment = hub.get_environment(tmp_path / "node")
    for message in ranks(2).run(call_with_rank_cache, environment, get_load_error, REPO):
        assert message.startswith("Rank 1: Cannot read rank-00001/") and "403" in message


@pytest.mark.parametrize("content", ["shards", "checkpoint"])
def test_load_reshards_from_hub_online_and_offline(content, hub, source, shards):
    if content == "shards":
        shardkit.push(shards, REPO)
    else:
        hub.add(REPO, read_directory(source))
    assert_matches_reference([compare_with_reference(source, REPO)])
    hub.fault = lambda *_: 500
    assert_matches_reference([compare_with_reference(source, REPO)])


def test_one_of_four_ranks_downloads_about_a_quarter(hub, checkpoint, make_shards):
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    source = checkpoint("llama", **sizes, num_key_value_heads=4)
    shardkit.push(make_shards(source, 4), REPO)
    shardkit.open_shard(REPO, rank=0)
    size_ratio = hub.count_weight_bytes_sent() / (source / "model.safetensors").stat().st_size
    print(f"one rank of four downloaded {size_ratio:.1%}")
    assert 0.25 <= size_ratio <= 0.27


def test_inspect_doctor_verify_merge_and_convert_accept_hub_id(hub, source, shards, tmp_path):
    shardkit.push(shards, REPO)
    assert shardkit.inspect(REPO) == shardkit.inspect(shards)
    assert shardkit.doctor(REPO)[-1].status == "ok" and hub.count_weight_bytes_sent() == 0
    with pytest.raises(ShardkitError, match=re.escape("tp=8. Available TP sizes: 2")):
        shardkit.inspect(REPO, tp=8)
    shardkit.verify(REPO, against=shardkit.merge(REPO, tmp_path / "merged"))
    shardkit.convert(REPO, tmp_path / "three", 3)
    shardkit.verify(tmp_path / "three", against=source)


def test_pull_adds_ranks_incrementally(hub, checkpoint, make_shards, tmp_path):
    all_shards = make_shards(checkpoint("llama"), 4)
    out = tmp_path / "out"
    shardkit.push(all_shards, REPO)
    assert shardkit.verify(shardkit.pull(REPO, out, ranks="0-1")).ranks == [0, 1]
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    flip_byte(get_part_path(out, 1), -1)
    hub.sent.clear()
    shardkit.pull(REPO, out, ranks="1, 2-3")
    assert read_directory(out) == read_directory(all_shards)
    assert sorted(path[4:14] for path, n in hub.sent if n) == [f"rank-0000{r}" for r in (1, 2, 3)]


def test_pull_rejects_ambiguous_arguments_and_overwrites(hub, checkpoint, make_shards, shards):
    for tp in (2, 3):
        shardkit.push(make_shards(checkpoint("gpt2"), tp), REPO)
    with pytest.raises(ShardkitError, match="--tp"):
        shardkit.pull(REPO, shards)
    for ranks in ("3", "2-1", "a", "", [-1]):
        with pytest.raises(ShardkitError, match="within 0-2"):
            shardkit.pull(REPO, shards, tp=3, ranks=ranks)
    with pytest.raises(ShardkitError, match="not empty"):
        shardkit.pull(REPO, checkpoint("gpt2"), tp=3, force=True)
    with pytest.raises(ShardkitError, match="--force"):
        shardkit.pull(REPO, shards, tp=3)
    shardkit.pull(REPO, shards, tp=3, ranks=[2], force=True)
    assert shardkit.verify(shards, against=checkpoint("gpt2")).ranks == [2]


@pytest.mark.parametrize("fault", ["truncate", "corrupt"])
def test_bad_download_is_retried_or_rejected(fault, hub, shards, tmp_path):
    shardkit.push(shards, REPO)
    if fault == "corrupt":
        files = dict(hub.repos[REPO].files)
        name = next(name for name in files if "rank-00001" in name)
        hub.add(REPO, files | {name: files[name][:-1] + b"?"})
        with pytest.raises(ShardkitError, match="does not match"):
            shardkit.pull(REPO, tmp_path / "out")
        assert not (tmp_path / "out" / "shardkit.json").exists()
    else:
        errors = iter([fault])
        hub.fault = lambda method, path: (
            next(errors, None) if method == "GET" and "rank-" in path else None
        )
        assert read_directory(shardkit.pull(REPO, tmp_path / "out")) == read_directory(shards)
