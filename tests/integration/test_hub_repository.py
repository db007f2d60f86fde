"""Listing a Hub repository, and its errors."""

import hashlib
import re
import threading

import pytest

import shardkit
from shardkit import ShardkitError
from shardkit.storage.hub.repository import HubRepository
from tests.utils.fake_hub import HttpError
from tests.utils.files import read_directory

REPO = "org/model"
FILES = {"config.json": b"{}", "1_Pooling/config.json": b"{ }", "a/b/model.safetensors": b"data"}


def test_single_listing_returns_nested_files_and_sha256(hub):
    hub.add(REPO, FILES)
    repository = HubRepository(REPO, None)
    assert repository.sizes == {name: len(data) for name, data in FILES.items()}
    assert repository.directories == {"1_Pooling", "a"}
    inner = repository.open_subdirectory("a")
    assert inner.sha256 == {"b/model.safetensors": hashlib.sha256(b"data").hexdigest()}
    assert sum(REPO in path for _, path in hub.requests) == 2
    assert inner.open_subdirectory("b").read("model.safetensors", 1, 2) == b"at"
    with pytest.raises(ShardkitError, match="has no subfolder c"):
        repository.open_subdirectory("c")


def test_paginated_listing_is_complete(hub):
    hub.add(REPO, FILES)
    hub.page_size = 2
    assert HubRepository(REPO, None).sizes.keys() == FILES.keys()


def test_listing_timeout_is_reported(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 0.02)
    hub.add(REPO, FILES)
    finished = threading.Event()
    hub.fault = lambda _, path: finished.wait(10) and "drop" if "/tree/" in path else None
    with pytest.raises(ShardkitError, match="Cannot list the files") as caught:
        HubRepository(REPO, None)
    finished.set()
    assert "timed out" in str(caught.value)


@pytest.mark.parametrize("header", [{"RateLimit": '"api";r=0;t=200'}, {"Retry_After": "200"}])
@pytest.mark.parametrize(
    "request_key",
    [("GET", REPO), ("GET", "/tree/"), ("HEAD", "config"), ("GET", "config"), ("GET", "/a/b/")],
)
def test_http_429_is_retried_after_header_delay(header, request_key, hub, monkeypatch):
    hub.add(REPO, FILES)
    delays = []
    monkeypatch.setattr("shardkit.storage.hub.errors.time.sleep", delays.append)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", delays.append)

    def limit_rate(method, path):
        is_limited = method == request_key[0] and request_key[1] in path and sum(delays) < 200
        return HttpError(429, **header) if is_limited else None

    hub.fault = limit_rate
    repository = HubRepository(REPO, None)
    assert repository.fetch_file("config.json").read_bytes() == b"{}"
    assert repository.read("a/b/model.safetensors", 0, 4) == b"data"
    assert len(delays) == 1 and 200 <= delays[0] <= 202


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_egress_quota_error_is_reported(name, hub, source, tmp_path):
    hub.add(REPO, read_directory(source))
    error = HttpError(402, X_Error_Code="EgressLimitReached", X_Error_Message="You used 9 of 8 TB.")
    hub.fault = lambda _, path: error if path.endswith(f"/{name}") else None
    with pytest.raises(ShardkitError, match=re.escape("egress (download) quota")) as caught:
        shardkit.convert(REPO, tmp_path / "out", 2)
    assert "9 of 8 TB" in str(caught.value)


@pytest.mark.parametrize("route", ["/objects/batch", "/commit/"])
def test_storage_quota_error_is_reported(route, hub, shards):
    error = HttpError(403, X_Error_Code="StorageLimitReached")
    hub.fault = lambda _, path: error if route in path else None
    with pytest.raises(ShardkitError, match="storage quota"):
        shardkit.push(shards, REPO)
