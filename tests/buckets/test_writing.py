"""Converting and pushing to a bucket: atomicity, resumption and ownership of objects."""

import pkgutil
import random
import shutil
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import shardkit
from shardkit import ShardkitError
from tests.utils.files import edit_config, edit_weights, read_directory
from tests.utils.models import build_model
from tests.utils.ranks import FORKSERVER_CONTEXT
from tests.utils.seaweedfs import (
    READ_ONLY_ACCESS_KEY,
    read_prefix,
    upload_directory,
    write_object,
)


def create_fine_tune(source, directory):
    """Its weights and config differ, it lacks one auxiliary file, and it has another."""
    shutil.copytree(source, directory)
    edit_weights(directory, lambda weights: {name: 2 * each for name, each in weights.items()})
    edit_config(directory, rms_norm_eps=1e-3)
    (directory / "generation_config.json").unlink()
    (directory / "LICENSE").write_text("Terms")
    return directory


@pytest.fixture(scope="module")
def fine_tune(checkpoint, make_session_directory):
    return create_fine_tune(checkpoint("llama"), make_session_directory("fine_tune") / "model")


def count_uploads(proxy):
    return sum(each.method == "PUT" and ".upload" in each.path for each in proxy.requests)


def test_bucket_conversion_is_byte_identical_and_uses_no_disk(
    large_checkpoint, make_shards, get_uploaded_url, url, proxy, tmp_path, monkeypatch
):
    source_url = get_uploaded_url(large_checkpoint)
    expected = read_directory(make_shards(large_checkpoint, 2))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    local_suffixes = set()

    def record_local_files(*_):
        local_suffixes.update(path.suffix for path in tmp_path.rglob("*") if path.is_file())

    shardkit.convert(source_url, url, 2, progress=record_local_files)
    assert read_prefix(url) == expected and local_suffixes == {".json"}
    source_bytes = (large_checkpoint / "model.safetensors").stat().st_size
    assert proxy.count_response_bytes() < 1.02 * source_bytes
    shardkit.convert(source_url, tmp_path / "local", 2)
    assert read_directory(tmp_path / "local") == expected


def test_resharding_and_hub_sources_match_local_conversions(
    hub, large_checkpoint, make_shards, get_uploaded_url, url, tmp_path
):
    hub.add("org/model", read_directory(large_checkpoint))
    shards_url = get_uploaded_url(make_shards(large_checkpoint, 4))
    for name, source in {"hub": "org/model", "shards": shards_url}.items():
        shardkit.convert(source, tmp_path / name, 2, dtype="bfloat16")
        # A part above the server's limit for a copy passes through this process instead.
        with mock.patch("shardkit.storage.bucket.client.MAX_COPY_BYTES", 100_000):
            shardkit.convert(source, f"{url}/{name}", 2, dtype="bfloat16")
        assert read_prefix(f"{url}/{name}") == read_directory(tmp_path / name)
    shardkit.verify(f"{url}/hub", against="org/model")


def test_hub_source_is_buffered_within_a_few_files(hub, url, tmp_path, monkeypatch):
    """The first block of the shared part has the norms of every layer."""
    monkeypatch.setattr("shardkit.tensors.download_buffer.REQUEST_BYTES", 500_000)
    monkeypatch.setattr("shardkit.tensors.download_buffer.PREFETCH_BYTES", 2_000_000)
    monkeypatch.setattr("shardkit.shards.writer.bucket_upload._THREAD_COUNT", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = build_model("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=16)
    model.save_pretrained(tmp_path / "source", max_shard_size="4MB")
    hub.add("org/model", read_directory(tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    buffer_sizes = []

    def record_buffer_size(*_):
        segments = tmp_path.glob("shardkit-*/*/window/*")
        spans = [map(int, segment.name.split("-")[1:]) for segment in segments]
        buffer_sizes.append(sum(stop - start for start, stop in spans))

    summary = shardkit.convert("org/model", url, 2, progress=record_buffer_size)
    assert summary.model_bytes > 50e6 and 0 < max(buffer_sizes) < 20e6


def test_quantized_conversion_matches_the_local_one(checkpoint, get_uploaded_url, url, tmp_path):
    source = checkpoint("llama", hidden_size=192, intermediate_size=256)
    shardkit.convert(source, tmp_path, 2, quantize="int8")
    shardkit.convert(get_uploaded_url(source), url, 2, quantize="int8")
    assert read_prefix(url) == read_directory(tmp_path)


def test_corrupt_hub_download_is_neither_committed_nor_reused(hub, source, url):
    files = read_directory(source)
    hub.add("org/model", files)
    hub.corrupted["model.safetensors"] = files["model.safetensors"][:-8] + b"corrupt!"
    with pytest.raises(ShardkitError, match="is corrupt"):
        shardkit.convert("org/model", url, 2)
    assert all(name.endswith(".upload") for name in read_prefix(url))


def test_finished_conversion_is_not_repeated(source, url, proxy, caplog):
    shardkit.convert(source, url, 2)
    proxy.requests.clear()
    shardkit.convert(source, url, 2)
    (source / "model.safetensors").touch()  # Now the values must be compared.
    shardkit.convert(source, url, 2)
    assert {request.method for request in proxy.requests} == {"GET"}
    assert caplog.text.count(f"{url} already contains these shards") == 2


def test_force_removes_only_what_the_old_manifest_lists(checkpoint, fine_tune, make_shards, url):
    shardkit.convert(checkpoint("llama"), url, 3)
    user_files = {"notes.txt": b"1", "rank-00002/notes.safetensors": b"2"}
    for name, content in user_files.items():
        write_object(f"{url}/{name}", content)
    with pytest.raises(ShardkitError, match="--force"):
        shardkit.convert(fine_tune, url, 2)
    shardkit.convert(fine_tune, url, 2, force=True)
    expected = read_directory(make_shards(fine_tune, 2)) | user_files
    assert read_prefix(url) == expected
    part = next(name for name in expected if name.startswith("rank-00001/"))
    write_object(f"{url}/{part}", expected[part][:-1] + b"?")
    shardkit.convert(fine_tune, url, 2, force=True)
    assert read_prefix(url) == expected


def test_user_objects_are_never_replaced(checkpoint, fine_tune, shards, url, monkeypatch):
    write_object(f"{url}/other/data/file", b"1")
    for function in (shardkit.merge, lambda *args: shardkit.convert(*args, 1, force=True)):
        with pytest.raises(ShardkitError, match=r"not empty \(data\)"):
            function(shards, f"{url}/other")
    upload_directory(shards, f"{url}/shards")
    write_object(f"{url}/shards/LICENSE", b"Mine")
    before = read_prefix(url)
    with pytest.raises(ShardkitError, match=r"LICENSE in .* was not written by shardkit"):
        shardkit.convert(fine_tune, f"{url}/shards", 2, force=True)
    with pytest.raises(ShardkitError, match="is the source"):
        shardkit.convert(f"{url}/shards", f"{url}/shards", 1, force=True)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", READ_ONLY_ACCESS_KEY)
    with pytest.raises(ShardkitError, match=r"Cannot write .* access was denied"):
        shardkit.convert(fine_tune, f"{url}/new", 2)
    assert read_prefix(url) == before


def test_shards_are_valid_before_each_write(
    checkpoint, fine_tune, make_shards, url, proxy, tmp_path
):
    """The proxy pauses each write, so this reads every state that a killed process could leave."""
    old = read_directory(make_shards(checkpoint("llama"), 2))
    new = read_directory(make_shards(fine_tune, 1))
    upload_directory(make_shards(checkpoint("llama"), 2), url)
    lock = threading.Lock()
    states = []

    def record_state(request):
        if request.method != "GET" and ".upload" not in request.path:
            with lock:
                try:
                    states.append(read_directory(shardkit.pull(url, tmp_path / str(len(states)))))
                except ShardkitError as error:
                    states.append(error)

    proxy.fault = record_state
    shardkit.convert(fine_tune, url, 1, force=True)
    old_count = states.count(old)
    assert old_count > 3 and states == [old] * old_count + [new] * (len(states) - old_count)
    assert len(states) > old_count + 3 and read_prefix(url) == new


@pytest.mark.parametrize("failing_write", ["/shardkit.json", "/config.json"])
def test_interrupted_conversion_resumes(
    failing_write, checkpoint, fine_tune, make_shards, get_uploaded_url, url, proxy
):
    """The first write is the commit, and the second follows it."""
    source_url = get_uploaded_url(fine_tune)
    upload_directory(make_shards(checkpoint("llama"), 2), url)
    proxy.fault = lambda each: (
        403 if each.method == "PUT" and each.path.endswith(failing_write) else None
    )
    with pytest.raises(ShardkitError, match="denied"):
        shardkit.convert(source_url, url, 1, force=True)
    proxy.fault = lambda _: None
    proxy.requests.clear()
    shardkit.convert(source_url, url, 1, force=True)
    assert count_uploads(proxy) == 0
    assert read_prefix(url) == read_directory(make_shards(fine_tune, 1))


def test_abandoned_conversion_is_reported_and_cleaned_up(
    checkpoint, fine_tune, make_shards, url, proxy
):
    proxy.fault = lambda request: 403 if request.path.endswith("/shardkit.json") else None
    with pytest.raises(ShardkitError, match="denied"):
        shardkit.convert(checkpoint("llama"), url, 3)
    proxy.fault = lambda _: None
    with pytest.raises(ShardkitError, match="unfinished"):
        shardkit.load(url)
    shardkit.convert(fine_tune, url, 1)
    assert read_prefix(url) == read_directory(make_shards(fine_tune, 1))


def test_interrupted_merge_resumes_and_excludes_another(
    fine_tune, make_shards, shards, url, proxy, tmp_path
):
    proxy.fault = lambda request: 403 if request.path.endswith("/config.json") else None
    with pytest.raises(ShardkitError, match="denied"):
        shardkit.merge(shards, url)
    proxy.fault = lambda _: None
    with pytest.raises(ShardkitError, match="unfinished output of another command"):
        shardkit.merge(make_shards(fine_tune, 2), url)
    proxy.requests.clear()
    shardkit.merge(shards, url)
    assert count_uploads(proxy) == 0
    assert read_prefix(url) == read_directory(shardkit.merge(shards, tmp_path / "merged"))


@pytest.mark.parametrize("has_old_shards", [False, True])
def test_one_of_two_writers_wins(has_old_shards, checkpoint, fine_tune, make_shards, url):
    if has_old_shards:
        upload_directory(make_shards(checkpoint("gpt2"), 2), url)
    write = "shardkit.storage.bucket.client.BucketClient.write_conditionally"
    original = pkgutil.resolve_name(write)
    barrier = threading.Barrier(2, timeout=60)

    def write_simultaneously(client, name, *args, **options):
        if name == "shardkit.json":
            barrier.wait()
        original(client, name, *args, **options)

    sources = [checkpoint("llama"), fine_tune]
    with mock.patch(write, write_simultaneously), ThreadPoolExecutor(2) as pool:
        # The second starts when the first is about to commit, so it sees the first's objects.
        futures = [pool.submit(shardkit.convert, sources[0], url, 2, force=True)]
        while not (barrier.n_waiting or futures[0].done()):
            time.sleep(0.01)
        futures.append(pool.submit(shardkit.convert, sources[1], url, 2, force=True))
    errors = [future.exception() for future in futures]
    assert errors.count(None) == 1 and "Another process wrote" in str(errors[0] or errors[1])
    assert read_prefix(url) == read_directory(make_shards(sources[errors.index(None)], 2))


@pytest.mark.parametrize(
    ("method", "other_commits"),
    [
        ("bucket_staging.BucketStaging.read_journal", True),
        ("bucket_commit.BucketTransaction.check_replaceable", False),
        ("bucket_commit.BucketTransaction.check_replaceable", True),
        ("bucket_staging.BucketStaging.move_upload", True),
    ],
)
def test_two_processes_can_run_the_same_conversion(
    method, other_commits, checkpoint, make_shards, url, monkeypatch
):
    """The other process advances just before this one first calls `method`."""
    source = checkpoint("llama")
    method = f"shardkit.shards.writer.{method}"
    original = pkgutil.resolve_name(method)
    first_call = threading.Lock()

    def convert_until_manifest():
        check = "shardkit.shards.writer.bucket_commit.BucketTransaction._check_parts_exist"
        with mock.patch(check, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            shardkit.convert(source, url, 2)

    def run_after_other_process(*args):
        if first_call.acquire(blocking=False):
            if other_commits:
                shardkit.convert(source, url, 2)
            else:
                convert_until_manifest()
        return original(*args)

    if method.endswith("read_journal"):
        convert_until_manifest()
    monkeypatch.setattr(method, run_after_other_process)
    assert shardkit.convert(source, url, 2) == shardkit.inspect(make_shards(source, 2))
    actual = {name: data for name, data in read_prefix(url).items() if "staging" not in name}
    assert actual == read_directory(make_shards(source, 2))


def test_lost_responses_do_not_fail_a_conversion(checkpoint, make_shards, url, proxy):
    seen = set()

    def drop_first_response(request):
        if request.method == "PUT" and request.path not in seen:
            seen.add(request.path)
            return "drop response"

    proxy.fault = drop_first_response
    shardkit.convert(checkpoint("llama"), url, 2)
    assert read_prefix(url) == read_directory(make_shards(checkpoint("llama"), 2))


def test_source_that_changes_commits_nothing(source, url):
    source_url = upload_directory(source, f"{url}/source")
    with pytest.raises(ShardkitError, match="changed while"):
        shardkit.convert(
            source_url,
            f"{url}/out",
            2,
            progress=lambda *_: write_object(f"{source_url}/generation_config.json", b"{}"),
        )
    assert read_prefix(f"{url}/out") == {}


def test_push_keeps_one_model_per_prefix(checkpoint, fine_tune, make_shards, url):
    shards = make_shards(checkpoint("llama"), 2)
    assert shardkit.push(shards, url) == shardkit.push(shards, url)
    with pytest.raises(ShardkitError, match="of another model"):
        shardkit.push(make_shards(fine_tune, 1), url)
    with pytest.raises(ShardkitError, match="--force"):
        shardkit.push(make_shards(fine_tune, 2), url)
    with pytest.raises(ShardkitError, match="only to the Hub"):
        shardkit.push(shards, url, public=True)
    assert read_prefix(f"{url}/tp2") == read_directory(shards)
    shardkit.push(make_shards(fine_tune, 2), url, force=True)
    shardkit.push(make_shards(fine_tune, 1), url)
    assert [shardkit.inspect(url, tp=tp).tp for tp in (1, 2)] == [1, 2]


def convert_after_signal(started, *args):
    started.set()
    shardkit.convert(*args, force=True)


@pytest.mark.slow
def test_killed_conversion_leaves_loadable_shards(
    large_checkpoint, make_shards, get_uploaded_url, url, tmp_path
):
    sources = [large_checkpoint, create_fine_tune(large_checkpoint, tmp_path / "fine_tune")]
    states = [shardkit.open_shard(make_shards(source, 1)) for source in sources]

    def start_conversion(source):
        started = FORKSERVER_CONTEXT.Event()
        process = FORKSERVER_CONTEXT.Process(
            target=convert_after_signal, args=(started, get_uploaded_url(source), url, 1)
        )
        process.start()
        assert started.wait(120)
        return process

    def load_current_index():
        engine = shardkit.load(url, device="cpu")
        index = int(engine.config.rms_norm_eps == 1e-3)
        actual = engine.module.state_dict()
        assert all(torch.equal(actual[name], each) for name, each in states[index].items())
        return index

    shardkit.convert(sources[1], url, 1)
    process = start_conversion(sources[0])
    start_time = time.monotonic()
    process.join()
    duration = time.monotonic() - start_time
    generator = random.Random(0)
    current_index = load_current_index()
    outcomes = []
    while len(outcomes) < 20:
        process = start_conversion(sources[1 - current_index])
        process.join(generator.uniform(0.2, 1) * duration)
        process.kill()
        process.join()
        previous_index = current_index
        current_index = load_current_index()
        assert process.exitcode in (0, -signal.SIGKILL)
        if process.exitcode:
            outcomes.append("old" if current_index == previous_index else "new")
    print(f"shards after 20 kills: {Counter(outcomes)}")
    shardkit.convert(get_uploaded_url(sources[1 - current_index]), url, 1, force=True)
    assert read_prefix(url) == read_directory(make_shards(sources[1 - current_index], 1))
