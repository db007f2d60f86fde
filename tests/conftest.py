import functools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

# Remote code is copied here; this must be set before transformers is imported.
MODULES_CACHE = tempfile.TemporaryDirectory()
os.environ["HF_MODULES_CACHE"] = MODULES_CACHE.name
# The reference uses the Hub client without shardkit's cap on timeouts.
os.environ["HF_HUB_ETAG_TIMEOUT"] = os.environ["HF_HUB_DOWNLOAD_TIMEOUT"] = "86400"

import pytest
import torch
from hypothesis import settings
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import shardkit
from tests.utils.fake_hub import TOKEN, FakeHub, configure_client
from tests.utils.models import build_model
from tests.utils.ranks import RankPool
from tests.utils.triton_kernels import enable_kernels

if not torch.cuda.is_available():  # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # Rank processes are slow to start, so one xdist worker runs all tests that use them.
        group = "ranks" if "ranks" in item.fixturenames else item.path.name
        if item.path.parent.name == "serve":  # Its modules share one daemon.
            group = "serve"
        item.add_marker(pytest.mark.xdist_group(group))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def ranks():
    """`ranks(size, backend)` returns a RankPool that lasts for the session."""
    pools = {}

    def get_pool(size, backend="gloo"):
        return pools.setdefault((size, backend), RankPool(size, backend=backend))

    yield get_pool
    for pool in pools.values():
        pool.stop()


@pytest.fixture(scope="session")
def make_session_directory(tmp_path_factory):
    """Create directories that are deleted when the session ends, even if a test failed."""
    with ExitStack() as cleanup:

        def make_directory(name):
            directory = tmp_path_factory.mktemp(name)
            cleanup.callback(shutil.rmtree, directory)
            return directory

        yield make_directory


@pytest.fixture(scope="session")
def checkpoint(make_session_directory):
    """`checkpoint(name, **config_overrides)` returns a shared directory. Do not modify it."""

    @functools.cache
    def make_checkpoint(name, **config_overrides):
        directory = make_session_directory(name)
        build_model(name, **config_overrides).save_pretrained(directory)
        return directory

    return make_checkpoint


@pytest.fixture(scope="session")
def make_shards(make_session_directory):
    """`make_shards(source, tp, dtype)` returns a shared directory. Do not modify it."""

    @functools.cache
    def convert_once(source, _source_mtime, tp, dtype):
        directory = make_session_directory("shards")
        shardkit.convert(source, directory, tp, dtype=dtype)
        return directory

    def get_shards(source, tp, dtype=None):
        # pytest reuses the path of a deleted tmp_path, so a path does not identify a checkpoint.
        source_mtime = source.stat().st_mtime_ns if isinstance(source, Path) else None
        return convert_once(source, source_mtime, tp, dtype)

    return get_shards


@pytest.fixture
def interpreter():
    """Run the Triton kernels on the CPU, whose interpreter has no bfloat16."""
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is enabled only without a GPU")
    pytest.importorskip("triton", "3.7")  # Loops fail in older interpreters with current NumPy.
    with enable_kernels("cpu", torch.float32, torch.float16) as variants:
        yield variants


@pytest.fixture
def source(checkpoint, tmp_path):
    """A Llama checkpoint that the test may modify."""
    return shutil.copytree(checkpoint("llama"), tmp_path / "source")


@pytest.fixture
def shards(checkpoint, make_shards, tmp_path):
    """TP 2 Llama shards that the test may modify."""
    return shutil.copytree(make_shards(checkpoint("llama"), 2), tmp_path / "shards")


@pytest.fixture(scope="session")
def checkpoint_with_tokenizer(make_session_directory):
    """A GPT-Neo checkpoint whose tokenizer has the tokens w0 to w210."""
    directory = make_session_directory("checkpoint_with_tokenizer")
    build_model("gpt_neo").save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(211)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    return directory


@pytest.fixture
def hub(tmp_path):
    """Point the client at a FakeHub, with an empty cache and no delay between retries."""
    server = FakeHub()
    time_without_sleep = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    with (
        configure_client(server.get_environment(tmp_path / "cache")),
        mock.patch("huggingface_hub.utils._http.time", time_without_sleep),
        mock.patch("shardkit.storage.hub.errors.time", time_without_sleep),
    ):
        yield server
        # Download threads keep retrying after a failed conversion. A connection error in one
        # would close the HTTP client that the next test is using.
        for thread in threading.enumerate():
            if "_run_download_loop" in thread.name:
                thread.join()
    server.shutdown()
    server.server_close()


@pytest.fixture
def run(hub, tmp_path):
    """`run(*command, **environment)` asserts success against the FakeHub and returns stdout."""

    def run_command(*command, **environment_overrides):
        path = os.pathsep.join(
            map(str, [tmp_path, Path(sys.executable).parent, os.environ["PATH"]])
        )
        environment = os.environ | {"PATH": path, "WORK": str(tmp_path / "work")}
        environment |= environment_overrides
        command = list(map(str, command))
        result = subprocess.run(
            command,
            cwd=Path(__file__).parents[1],
            env=environment,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert result.returncode == 0, result.stderr
        assert TOKEN not in result.stdout + result.stderr
        return result.stdout

    return run_command
