"""Uncached files: `convert` and `verify` bypass the page cache, and `load` prefetches."""

import ctypes
import errno
import mmap
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

import shardkit
from shardkit import ShardkitError
from shardkit.loader.transfer.prefetch import Prefetcher, prefetch_blocks
from shardkit.shards.checksums import BLOCK_BYTES, HASH_STEP_BYTES, count_blocks
from shardkit.shards.reader.shard_reader import ShardReader
from shardkit.utils.page_cache import CacheProbe, is_cached, prefetch_range, read_direct
from tests.utils.files import flip_byte, get_part_path, read_directory
from tests.utils.models import load_reference_model
from tests.utils.reference import DEVICES


def get_block_residency(path):
    size = path.stat().st_size
    with path.open("rb") as file:
        probe = CacheProbe(file.fileno(), size)
    ends = [min(size, (index + 1) * BLOCK_BYTES) for index in range(count_blocks(size))]
    return [not probe.is_evicted(end - 1) for end in ends]


def evict_files(*paths):
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            supports_direct_reads = read_direct(file.fileno(), memoryview(mmap.mmap(-1, 4096)), 0)
        if any(get_block_residency(path)) or not supports_direct_reads:
            pytest.skip("this file system does not support page eviction or direct reads")


@pytest.fixture(autouse=True)
def remove_output(tmp_path):
    """Delete the 130 MB of shards that each test writes."""
    yield
    shutil.rmtree(tmp_path)


def disable_early_prefetch():
    return mock.patch("shardkit.loader.transfer.prefetch._iter_local_paths", return_value=[])


@pytest.fixture
def large_checkpoint(checkpoint):
    """A checkpoint whose parts have many checksum blocks, the last with an unaligned length."""
    return checkpoint("llama", vocab_size=170_001, intermediate_size=333)


@pytest.fixture
def uncached_shards(large_checkpoint, tmp_path):
    shardkit.convert(large_checkpoint, tmp_path, 2)
    evict_files(get_part_path(tmp_path, 0), get_part_path(tmp_path, 1))
    return tmp_path


@pytest.mark.parametrize("misalignment", [0, 8])
def test_scan_block_returns_file_bytes_when_uncached(misalignment, uncached_shards):
    """A misaligned buffer simulates a file system without direct reads."""
    buffer = memoryview(mmap.mmap(-1, BLOCK_BYTES + 8))[misalignment:][:BLOCK_BYTES]
    with ShardReader(uncached_shards) as reader:
        part = reader.open_rank(0)[0]
        blocks = range(count_blocks(part.size))
        data = b"".join(bytes(part.scan_block(i, buffer)) for i in blocks)
    assert get_block_residency(get_part_path(uncached_shards, 0))[-1] == bool(misalignment)
    assert data == get_part_path(uncached_shards, 0).read_bytes()


@pytest.mark.parametrize("step", [BLOCK_BYTES, HASH_STEP_BYTES])
def test_stream_block_returns_file_bytes(step, uncached_shards):
    buffer = memoryview(bytearray(BLOCK_BYTES))
    with ShardReader(uncached_shards) as reader:
        part = reader.open_rank(0)[0]
        blocks = range(count_blocks(part.size))
        data = b"".join(bytes(part.stream_block(i, buffer, True, step)) for i in blocks)
    assert data == get_part_path(uncached_shards, 0).read_bytes()


def test_direct_and_buffered_writes_give_identical_files(
    large_checkpoint, uncached_shards, tmp_path
):
    direct = tmp_path / "direct"
    buffered = tmp_path / "buffered"
    shardkit.convert(large_checkpoint, direct, 2)
    with mock.patch(
        "os.pwritev", side_effect=OSError(errno.EINVAL, "direct writes are not supported")
    ):
        shardkit.convert(large_checkpoint, buffered, 2)
    assert not get_block_residency(get_part_path(direct, 0))[-2]
    assert get_block_residency(get_part_path(buffered, 0))[-2]
    assert read_directory(direct) == read_directory(buffered)


def test_verify_detects_corruption_without_filling_cache(uncached_shards):
    flip_byte(get_part_path(uncached_shards, 1), -5)
    evict_files(get_part_path(uncached_shards, 1))
    with pytest.raises(ShardkitError, match="rank-00001"):
        shardkit.verify(uncached_shards)
    assert not get_block_residency(get_part_path(uncached_shards, 1))[-1]


@pytest.mark.parametrize("device", DEVICES)
def test_uncached_load_verifies_weights_and_fills_cache(device, large_checkpoint, tmp_path):
    shardkit.convert(large_checkpoint, tmp_path, 1)
    part = get_part_path(tmp_path, 0)
    with disable_early_prefetch():
        evict_files(part)
        state_dict = shardkit.load(tmp_path, device=device).module.state_dict()
        assert all(get_block_residency(part))
        for name, expected in load_reference_model(large_checkpoint).state_dict().items():
            assert torch.equal(state_dict[name].cpu(), expected)
        flip_byte(part, -5)
        evict_files(part)
        with pytest.raises(ShardkitError, match="checksums"):
            shardkit.load(tmp_path, device=device)


def mock_nonblocking_reads(error=0):
    def preadv2(*_):
        ctypes.set_errno(error)
        return -1 if error else 1

    return mock.patch("shardkit.utils.page_cache._LIBC.preadv2", preadv2)


def test_is_cached_returns_false_for_evicted_page(uncached_shards):
    with get_part_path(uncached_shards, 0).open("rb") as file, mock_nonblocking_reads():
        assert not is_cached(file.fileno(), BLOCK_BYTES)


def test_is_cached_distinguishes_cached_missing_and_unknown(uncached_shards):
    path = get_part_path(uncached_shards, 0)
    size = len(path.read_bytes())
    with path.open("rb") as file, path.open("ab") as unreadable:
        assert is_cached(file.fileno(), size - 1) is True
        assert is_cached(file.fileno(), size) is False
        assert is_cached(unreadable.fileno(), size - 1) is None


def test_prefetcher_skips_cached_files(uncached_shards):
    paths = [get_part_path(uncached_shards, rank) for rank in range(2)]
    paths[0].read_bytes()
    inodes = set()
    with mock.patch("shardkit.loader.transfer.prefetch.prefetch_range") as mock_prefetch:
        mock_prefetch.side_effect = lambda descriptor, *_: inodes.add(os.fstat(descriptor).st_ino)
        Prefetcher(paths).wait()
    assert inodes == {paths[1].stat().st_ino}


@pytest.fixture
def prefetched_blocks():
    """Make prefetching synchronous, one block per step, and record each (inode, block index)."""
    blocks = []

    def record_range(descriptor, start, length):
        prefetch_range(descriptor, start, length)
        assert not CacheProbe(descriptor, start + length).is_evicted(start + length - 1)
        blocks.append((os.fstat(descriptor).st_ino, start // BLOCK_BYTES))

    with (
        mock.patch("shardkit.loader.transfer.prefetch.PREFETCH_RANGE_BYTES", BLOCK_BYTES),
        mock.patch("shardkit.shards.reader.shard_reader.PREFETCH_RANGE_BYTES", BLOCK_BYTES),
        mock.patch("shardkit.shards.reader.shard_reader.prefetch_range", record_range),
        mock.patch.object(Prefetcher, "_submit", lambda _, run: run()),
    ):
        yield blocks


def read_with_prefetch(parts, process_blocks=list):
    with prefetch_blocks(parts, lambda: None, disk_thread_count=1) as blocks:
        process_blocks(blocks)


def test_prefetch_stays_fixed_distance_ahead_of_reads(uncached_shards, prefetched_blocks):
    processed_blocks = []
    with (
        ShardReader(uncached_shards) as reader,
        mock.patch("shardkit.shards.reader.shard_reader.is_cached") as mock_is_cached,
    ):
        mock_is_cached.return_value = False  # Ignore the kernel's readahead.
        parts = [reader.open_rank(rank)[0] for rank in range(2)]
        expected = [(part, index) for part in parts for index in range(count_blocks(part.size))]
        get_part_path(uncached_shards, 1).rename(uncached_shards / "moved")

        def process_blocks(blocks):
            processed_blocks.extend((part, index, len(prefetched_blocks)) for part, index in blocks)

        read_with_prefetch(parts, process_blocks)
        assert prefetched_blocks == [
            (os.fstat(part.file.fileno()).st_ino, index) for part, index in expected
        ]
    assert [(part, index) for part, index, _ in processed_blocks] == expected
    lengths = [min(BLOCK_BYTES, part.size - index * BLOCK_BYTES) for part, index in expected]
    for position, (*_, prefetched_count) in enumerate(processed_blocks, 1):
        distance = sum(lengths[position:prefetched_count])
        assert min(2 * BLOCK_BYTES, sum(lengths[position:])) <= distance < 3 * BLOCK_BYTES


@pytest.mark.parametrize("device", DEVICES)
def test_only_uncached_gpu_load_prefetches(device, large_checkpoint, tmp_path, prefetched_blocks):
    shardkit.convert(large_checkpoint, tmp_path, 1)
    evict_files(get_part_path(tmp_path, 0))
    with disable_early_prefetch():
        shardkit.load(tmp_path, device=device)
        assert (get_part_path(tmp_path, 0).stat().st_ino in dict(prefetched_blocks)) == (
            device != "cpu"
        )
        prefetched_blocks.clear()
        shardkit.load(tmp_path, device=device)
    assert not prefetched_blocks


def test_prefetch_skips_cached_blocks(uncached_shards, prefetched_blocks):
    get_part_path(uncached_shards, 0).read_bytes()
    with ShardReader(uncached_shards) as reader:
        read_with_prefetch(reader.open_rank(0))
    assert not prefetched_blocks


@pytest.mark.parametrize(("error", "expected"), [(errno.EAGAIN, True), (errno.EOPNOTSUPP, False)])
def test_unowned_file_is_prefetched_only_if_known_uncached(
    error, expected, uncached_shards, prefetched_blocks
):
    with (
        ShardReader(uncached_shards) as reader,
        mock.patch.object(CacheProbe, "is_evicted", return_value=False),
        mock_nonblocking_reads(error),
    ):
        read_with_prefetch(reader.open_rank(0))
    assert bool(prefetched_blocks) == expected


EXIT_AT_TORCH_IMPORT_SCRIPT = """
import sys, threading, time, shardkit

class ExitAtTorchImport:
    def find_spec(self, name, *_):
        if name == "torch":
            while threading.active_count() > 1:  # The prefetcher's threads start one another.
                time.sleep(0.01)
            sys.exit(0)

sys.meta_path.insert(0, ExitAtTorchImport())
shardkit.load(sys.argv[1])
"""


def test_rank_prefetches_its_files_before_importing_torch(uncached_shards):
    environment = os.environ | {"RANK": "1", "WORLD_SIZE": "2"}
    subprocess.run(
        [sys.executable, "-c", EXIT_AT_TORCH_IMPORT_SCRIPT, uncached_shards],
        env=environment,
        check=True,
    )
    assert all(get_block_residency(get_part_path(uncached_shards, 1)))
    assert not any(get_block_residency(get_part_path(uncached_shards, 0)))
