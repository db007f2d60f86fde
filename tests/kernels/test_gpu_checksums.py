"""The transfer to a GPU and its checksum kernel, against `xxhash`."""

import random
from itertools import pairwise
from unittest import mock

import pytest
import torch
import xxhash

import shardkit
from shardkit import ShardkitError
from shardkit.loader.transfer import cuda, gpu_checksums
from shardkit.loader.transfer.gpu_checksums import BlockCopy
from shardkit.shards.checksums import BLOCK_BYTES, count_blocks
from shardkit.shards.manifest import FileRecord
from shardkit.shards.reader.shard_reader import LocalShardFile
from shardkit.tensors.safetensors_header import TensorInfo
from tests.utils.files import flip_byte, get_part_path

DEVICE = torch.device("cuda", 0)


@pytest.fixture
def kernel():
    torch.zeros(1, device=DEVICE)
    gpu_checksums.start_compilation(DEVICE).join()
    kernel = gpu_checksums.get_checksum_kernel(DEVICE)
    assert kernel is not None
    return kernel


def test_kernel_compiles(tmp_path):
    gpu_checksums._compile_kernel("sm_90", tmp_path / "kernel.cubin")
    assert b"hash_blocks" in (tmp_path / "kernel.cubin").read_bytes()


@pytest.mark.gpu
def test_scattered_blocks_match_xxhash(kernel):
    generator = random.Random(0)
    blocks = []
    tensors = []
    expected = []
    for cut_count in [0, 1, 2, 30, 1000]:
        data = bytearray(generator.randbytes(BLOCK_BYTES))
        cuts = sorted(generator.sample(range(8, BLOCK_BYTES, 8), cut_count))
        blocks.append([])
        for start, stop in pairwise([0, *cuts, BLOCK_BYTES]):
            tensors.append(torch.frombuffer(data[start:stop], dtype=torch.uint8).to(DEVICE))
            blocks[-1].append(BlockCopy(start, stop - start, tensors[-1].data_ptr()))
        expected.append(xxhash.xxh3_64(data).hexdigest())
    assert gpu_checksums.hash_blocks(kernel, blocks, DEVICE) == expected


@pytest.mark.gpu
def test_every_tail_length_is_transferred_and_verified(kernel, tmp_path):
    """XXH3 treats lengths up to 240 bytes, and each remainder of 1 KiB, differently."""
    data = random.Random(0).randbytes(BLOCK_BYTES + 1100)
    (tmp_path / "part").write_bytes(data)
    expected = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(DEVICE)
    blocks = memoryview(data)[:BLOCK_BYTES], memoryview(data)[BLOCK_BYTES:]
    with (tmp_path / "part").open("rb") as file:
        parts = []
        for tail_length in range(1100):
            size = BLOCK_BYTES + tail_length
            checksums = [xxhash.xxh3_64_hexdigest(b) for b in (blocks[0], blocks[1][:tail_length])]
            record = FileRecord(size=size, checksums=checksums[: count_blocks(size)])
            name = str(tail_length)
            parts.append(
                LocalShardFile(name, record, file, {name: TensorInfo("uint8", (size,), 0)})
            )
        targets = {part.name: expected.new_zeros(part.size) for part in parts}
        cuda.transfer_to_gpu(parts, targets, DEVICE, True, lambda: None)
    assert all(target.equal(expected[: len(target)]) for target in targets.values())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("offset", [BLOCK_BYTES - 1, 2 * BLOCK_BYTES + 77, -1])
def test_corruption_names_the_file_and_tensor(offset, dtype, kernel, checkpoint, tmp_path):
    shardkit.convert(checkpoint("llama", vocab_size=70_001), tmp_path, 1)
    with mock.patch.object(cuda, "hash_blocks", wraps=cuda.hash_blocks) as hash_blocks:
        shardkit.load(tmp_path, dtype=dtype, kernel_inject=False)
    assert hash_blocks.called == (dtype is None)
    part = get_part_path(tmp_path, 0)
    flip_byte(part, offset)
    with pytest.raises(ShardkitError, match=rf"{part.name} is corrupt.*(embed_tokens|lm_head)"):
        shardkit.load(tmp_path, dtype=dtype, kernel_inject=False)


@pytest.mark.gpu
def test_load_verifies_on_the_host_while_the_kernel_compiles(checkpoint, tmp_path):
    shardkit.convert(checkpoint("llama", vocab_size=70_001), tmp_path, 1)
    flip_byte(get_part_path(tmp_path, 0), 2 * BLOCK_BYTES)
    with (
        mock.patch.object(gpu_checksums, "_get_cubin_path", return_value=tmp_path / "absent"),
        mock.patch.object(gpu_checksums, "start_compilation") as start_compilation,
        pytest.raises(ShardkitError, match="is corrupt"),
    ):
        shardkit.load(tmp_path)
    start_compilation.assert_called_once()
