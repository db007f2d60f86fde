import functools
from datetime import timedelta
from uuid import uuid4

import pytest

from tests.utils.fault_proxy import FaultProxy
from tests.utils.seaweedfs import BUCKET, PORT, is_server_available, upload_directory

collect_ignore_glob = [] if is_server_available() else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def require_server():
    """A file that is named on the command line is collected despite `collect_ignore_glob`."""
    if not is_server_available():
        pytest.skip("run with: python -m tests.utils.seaweedfs pytest tests/buckets")


@pytest.fixture
def url():
    """An empty prefix."""
    return f"s3://{BUCKET}/{uuid4().hex}"


@pytest.fixture(scope="session")
def get_uploaded_url():
    """`get_uploaded_url(directory)` returns a shared prefix of the same name. Do not modify it."""

    @functools.cache
    def upload_once(directory):
        return upload_directory(directory, f"s3://{BUCKET}/{uuid4().hex}/{directory.name}")

    return upload_once


@pytest.fixture(scope="session")
def large_checkpoint(checkpoint):
    """Each TP 2 part has several checksum blocks, download requests and upload chunks."""
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    return checkpoint("llama", **sizes, num_key_value_heads=4, vocab_size=4001)


@pytest.fixture
def proxy(monkeypatch):
    """Send requests through a FaultProxy, with short delays between retries."""
    backoff = dict.fromkeys(["init_backoff", "max_backoff"], timedelta(milliseconds=5))
    monkeypatch.setattr(
        "shardkit.storage.bucket.client.RETRY_CONFIG", {"max_retries": 3, "backoff": backoff}
    )
    with FaultProxy(PORT) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server
