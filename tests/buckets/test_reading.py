"""Loading, verifying and copying from a bucket, and the errors of its requests."""

import os
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import Counter
from pathlib import Path

import pytest
import torch

import shardkit
from shardkit import ShardkitError
from shardkit.loader.transfer.prefetch import prefetch_blocks, prefetch_rank_files
from shardkit.shards.checksums import BLOCK_BYTES
from shardkit.shards.reader.remote_files import REQUEST_BYTES
from shardkit.shards.reader.resolver import resolve_shards
from shardkit.utils.memory import MemoryInfo
from tests.utils.files import flip_byte, get_part_path, read_directory
from tests.utils.models import load_reference_model
from tests.utils.ranks import FORKSERVER_CONTEXT, RankPool
from tests.utils.reference import (
    DEVICES,
    assert_matches_reference,
    compare_with_reference,
    get_load_error,
)
from tests.utils.seaweedfs import delete_object, read_prefix, upload_directory, write_object
from tests.utils.server import MODEL_NAME, run_server


def assert_has_weights(model, source):
    actual = model.state_dict()
    for name, expected in load_reference_model(source).state_dict().items():
        assert torch.equal(actual[name].cpu(), expected), name


def list_part_ranges(proxy):
    """Return the requests for the data of parts, which are longer than those for headers."""
    return [
        (request.path, request.headers["Range"])
        for request in proxy.requests
        if "/rank-" in request.path and request.response_bytes > 100_000
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stored_tp", [1, 2, None], ids=["shards", "resharded", "checkpoint"])
def test_load_gives_the_source_weights_and_writes_none_to_disk(
    stored_tp, device, large_checkpoint, make_shards, get_uploaded_url, tmp_path, monkeypatch
):
    url = get_uploaded_url(
        make_shards(large_checkpoint, stored_tp) if stored_tp else large_checkpoint
    )
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert_has_weights(shardkit.load(url, device=device).module, large_checkpoint)
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".json"}


def compare_zero3_weights(source, url):
    import deepspeed

    model = shardkit.load_zero3(url, {"train_batch_size": 2, "zero_optimization": {"stage": 3}})
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert_has_weights(model, source)


@pytest.fixture
def rank_pool():
    pool = RankPool(2, FORKSERVER_CONTEXT)
    yield pool
    pool.stop()


def test_two_ranks_load_and_raise_the_same_error(checkpoint, shards, rank_pool, url):
    source = checkpoint("llama")
    shardkit.push(shards, url)
    assert_matches_reference(rank_pool.run(compare_with_reference, source, url))
    rank_pool.run(compare_zero3_weights, source, url)
    part = get_part_path(shards, 1).relative_to(shards)
    delete_object(f"{url}/tp2/{part}")
    for location, expected in [
        (url, f"Rank 1: {part} is missing from {url}/tp2."),
        ("s3://absent/shards", "the bucket absent does not exist"),
    ]:
        first, second = rank_pool.run(get_load_error, location)
        assert first == second and expected in first


def test_reload_replaces_the_weights_and_the_previous_download(
    checkpoint, make_shards, source, url, get_uploaded_url, tmp_path, monkeypatch
):
    model = load_reference_model(source)
    model.lm_head.weight.data.mul_(2)
    model.save_pretrained(source)
    shardkit.convert(source, url, 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    engine = shardkit.load(get_uploaded_url(make_shards(checkpoint("llama"), 1)), device="cpu")
    loaded_directory = Path(engine.name_or_path)
    for _ in range(3):
        engine.reload(url)
    assert_has_weights(engine.module, source)
    assert set(tmp_path.glob("shardkit-*/*/config.json")) == {
        loaded_directory / "config.json",
        Path(engine.name_or_path, "config.json"),
    }
    for _ in range(2):
        engine.reload(source)
    assert (source / "config.json").exists()


def test_commands_accept_a_url(hub, checkpoint_with_tokenizer, make_shards, url, tmp_path):
    source = checkpoint_with_tokenizer
    shards = make_shards(source, 2)
    # The prefix needs escaping, and consoles add an empty object for each directory.
    shards_url = upload_directory(shards, f"{url}/a b%20é+")
    write_object(f"{shards_url}/", b"")
    source_url = upload_directory(source, f"{url}/source")
    assert shardkit.inspect(f"{shards_url}/") == shardkit.inspect(shards)
    assert (
        shardkit.estimate(shards_url) == shardkit.estimate(source_url) == shardkit.estimate(source)
    )
    assert shardkit.doctor(shards_url)[-1].status == "ok"
    assert shardkit.verify(shards_url, against=source_url).ranks == [0, 1]
    assert read_directory(shardkit.pull(shards_url, tmp_path / "all")) == read_directory(shards)
    assert shardkit.verify(shardkit.pull(shards_url, tmp_path / "one", ranks="1")).ranks == [1]
    merged = read_directory(shardkit.merge(shards, tmp_path / "expected"))
    assert read_directory(shardkit.merge(shards_url, tmp_path / "merged")) == merged
    assert read_prefix(shardkit.merge(shards_url, f"{url}/merged")) == merged
    shardkit.push(shards_url, "org/shards")
    assert read_prefix(shardkit.pull("org/shards", f"{url}/copy")) == read_directory(shards)


@pytest.mark.slow
def test_generate_starts_ranks_after_this_process_has_used_a_bucket(
    checkpoint_with_tokenizer, make_shards, get_uploaded_url
):
    shards = make_shards(checkpoint_with_tokenizer, 2)
    shardkit.inspect(get_uploaded_url(shards))
    actual = shardkit.generate(get_uploaded_url(shards), "w1 w2", max_new_tokens=4)
    prompt = torch.tensor([[1, 2]])
    reference = load_reference_model(checkpoint_with_tokenizer)
    expected = reference.generate(prompt, max_new_tokens=4, do_sample=False)
    assert actual.token_ids == expected[0, 2:].tolist()


@pytest.mark.slow
def test_serve_matches_the_source_and_leaves_no_temporary_files(
    checkpoint_with_tokenizer, make_shards, get_uploaded_url, tmp_path
):
    url = get_uploaded_url(make_shards(checkpoint_with_tokenizer, 2))
    with run_server(url, environment={"TMPDIR": str(tmp_path)}) as server:
        completion = server.client.completions.create(
            model=MODEL_NAME, prompt="w1 w2", max_tokens=4, temperature=0
        )
        server.process.terminate()
        assert server.process.wait(60) == 0
    reference = load_reference_model(checkpoint_with_tokenizer)
    tokens = reference.generate(torch.tensor([[1, 2]]), max_new_tokens=4, do_sample=False)
    assert completion.choices[0].text.split() == [f"w{token}" for token in tokens[0, 2:]]
    assert not list(tmp_path.glob("shardkit-*"))


def test_one_of_four_ranks_reads_about_a_quarter(
    large_checkpoint, make_shards, get_uploaded_url, proxy
):
    url = get_uploaded_url(make_shards(large_checkpoint, 4))
    proxy.requests.clear()
    shardkit.open_shard(url, rank=1)
    ratio = proxy.count_response_bytes() / (large_checkpoint / "model.safetensors").stat().st_size
    print(f"one rank of four read {ratio:.1%}")
    assert 0.24 <= ratio <= 0.27


def test_load_reuses_what_was_downloaded_before_it(
    large_checkpoint, make_shards, get_uploaded_url, proxy
):
    from shardkit.loader.options import LoadOptions
    from shardkit.loader.tensor_parallel import load_model

    url = get_uploaded_url(make_shards(large_checkpoint, 1))
    with prefetch_rank_files(url, None) as prefetcher:
        prefetcher.wait()
        early_ranges = list_part_ranges(proxy)
        engine = load_model(url, LoadOptions(device="cpu"), prefetcher)
    assert len(early_ranges) > 2 and list_part_ranges(proxy) == early_ranges
    assert_has_weights(engine.module, large_checkpoint)


def test_memory_check_counts_the_early_download_once(
    large_checkpoint, make_shards, get_uploaded_url, monkeypatch
):
    from shardkit.loader.options import LoadOptions
    from shardkit.loader.tensor_parallel import load_model

    url = get_uploaded_url(make_shards(large_checkpoint, 1))
    weight_bytes = shardkit.inspect(url).model_bytes
    # The early download stops after one request.
    monkeypatch.setattr("shardkit.loader.transfer.prefetch._EARLY_MEMORY_FRACTION", 1e-9)

    def load_with_free_bytes(free_bytes, dtype=None):
        memory = MemoryInfo("host", "the host", free_bytes)
        monkeypatch.setattr("shardkit.loader.memory_check.get_host_memory", lambda: memory)
        with prefetch_rank_files(url, None) as prefetcher:
            prefetcher.wait()
            load_model(url, LoadOptions(device="cpu", dtype=dtype), prefetcher)

    load_with_free_bytes(weight_bytes - REQUEST_BYTES)
    with pytest.raises(ShardkitError, match="The weights need"):
        load_with_free_bytes(weight_bytes - REQUEST_BYTES - 1)
    # A cast needs the download and the result at once.
    load_with_free_bytes(weight_bytes * 3 // 2, "bfloat16")
    with pytest.raises(ShardkitError, match="The weights need"):
        load_with_free_bytes(weight_bytes, "bfloat16")


def test_block_transfer_downloads_concurrently_and_frees_each_block(
    large_checkpoint, make_shards, get_uploaded_url, proxy
):
    """This is how the GPU transfer reads."""
    shards = make_shards(large_checkpoint, 1)
    part = resolve_shards(get_uploaded_url(shards)).reader.open_rank(0)[0]
    barrier = threading.Barrier(3, timeout=60)
    arrivals = iter(range(3))

    def wait_for_concurrent_requests(_):
        if next(arrivals, None) is not None:
            barrier.wait()

    proxy.fault = wait_for_concurrent_requests
    buffer = memoryview(bytearray(BLOCK_BYTES))
    with prefetch_blocks([part], lambda: None, disk_thread_count=2) as blocks:
        data = b"".join(bytes(each.stream_block(index, buffer, True, 1)) for each, index in blocks)
    assert data == get_part_path(shards, 0).read_bytes() and not barrier.broken
    assert max(Counter(list_part_ranges(proxy)).values()) == 1
    assert part.download.memory[:] == bytes(part.size)


def test_corrupt_and_truncated_parts_are_named(source, url, tmp_path):
    shards = tmp_path / "shards"
    shardkit.convert(source, shards, 1)
    path = get_part_path(shards, 0)
    flip_byte(path, -5)
    upload_directory(shards, url)
    for function in (
        shardkit.verify,
        shardkit.load,
        lambda url: shardkit.convert(url, tmp_path / "two", 2),
    ):
        with pytest.raises(ShardkitError, match=f"{path.name} is corrupt"):
            function(url)
    write_object(f"{url}/{path.relative_to(shards)}", path.read_bytes()[:-1])
    with pytest.raises(ShardkitError, match="the manifest expects"):
        shardkit.load(url)


@pytest.mark.parametrize("fault", [429, 503, "drop", "truncate"])
def test_transient_fault_in_every_request_is_retried(fault, shards, url, proxy, tmp_path):
    attempts = Counter()

    def fail_first_attempt(request):
        key = request.method, request.path, (request.headers["Range"] or "").rpartition("-")[2]
        attempts[key] += 1
        return fault if attempts[key] == 1 else None

    upload_directory(shards, url)
    proxy.fault = fail_first_attempt
    assert read_directory(shardkit.pull(url, tmp_path / "out")) == read_directory(shards)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (403, r"access was denied \(403 Injected\)"),
        (503, "throttling"),
        (501, "does not implement"),
        (301, "Set AWS_REGION"),
        ("drop", "connection failed"),
        ("truncate", "connection failed"),
    ],
)
def test_persistent_fault_is_one_message_without_credentials(
    fault, message, checkpoint, make_shards, get_uploaded_url, proxy, monkeypatch
):
    url = get_uploaded_url(make_shards(checkpoint("llama"), 2))
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-token")
    proxy.fault = lambda request: fault
    with pytest.raises(ShardkitError, match=message) as caught:
        shardkit.verify(url)
    assert "dummy" not in "".join(traceback.format_exception(caught.value.with_traceback(None)))
    monkeypatch.delenv("AWS_SESSION_TOKEN")
    proxy.fault = lambda request: fault if "/rank-00001/" in request.path else None
    with pytest.raises(ShardkitError, match=f"^Cannot read {url}/rank-00001/.*{message}"):
        shardkit.verify(url)


def test_object_that_changes_midway_is_an_error(shards, url):
    upload_directory(shards, url)
    part = resolve_shards(url).reader.open_rank(0)[0]
    write_object(f"{url}/{part.name}", bytes(part.size))
    with pytest.raises(ShardkitError, match="changed while this command was running"):
        part.stream_block(0, memoryview(bytearray(BLOCK_BYTES)), False, BLOCK_BYTES)


def test_wrong_location_is_named(url):
    with pytest.raises(ShardkitError, match=f"no files under {url}"):
        shardkit.inspect(url)
    with pytest.raises(ShardkitError, match="applies only to a Hub id"):
        shardkit.inspect(url, revision="main")


EXIT_AT_TORCH_IMPORT_SCRIPT = """
import sys, shardkit

def exit_at_torch_import(event, arguments):
    if event == "import" and arguments[0] == "torch":
        sys.stdin.read()
        sys.exit(0)

sys.addaudithook(exit_at_torch_import)
shardkit.load(sys.argv[1])
"""


def test_download_starts_before_the_imports_and_does_not_delay_the_exit(
    checkpoint, make_shards, get_uploaded_url, proxy
):
    url = get_uploaded_url(make_shards(checkpoint("llama"), 2))
    is_requested = threading.Event()
    has_exited = threading.Event()

    def stall_part_request(request):
        if "/rank-00001/" in request.path:
            is_requested.set()
            has_exited.wait()

    proxy.fault = stall_part_request
    command = [sys.executable, "-c", EXIT_AT_TORCH_IMPORT_SCRIPT, url]
    environment = os.environ | {"RANK": "1", "WORLD_SIZE": "2"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as process:
        try:
            assert is_requested.wait(120)
            process.stdin.close()
            assert process.wait(120) == 0
        finally:
            process.kill()
            has_exited.set()


FORK_SCRIPT = """
import os, sys, shardkit
from shardkit.shards.reader.resolver import resolve_shards

root = resolve_shards(sys.argv[1]).reader.root
if os.fork() == 0:
    try:
        shardkit.inspect(sys.argv[1])
    except shardkit.ShardkitError as error:
        print(error)
    sys.exit()
os.wait()
print(os.listdir(root), "torch" in sys.modules)
"""


def test_forked_child_raises_instead_of_hanging(
    checkpoint, make_shards, get_uploaded_url, tmp_path
):
    url = get_uploaded_url(make_shards(checkpoint("llama"), 2))
    output = subprocess.check_output(
        [sys.executable, "-c", FORK_SCRIPT, url],
        text=True,
        timeout=120,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    assert "'spawn' method" in output and output.endswith("['shardkit.json'] False\n")
    assert list(tmp_path.iterdir()) == []
