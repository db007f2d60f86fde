"""Credentials and endpoints. For GCS and Azure, only the first request is checked."""

import os
import sys

import pytest

import shardkit
from shardkit import ShardkitError
from shardkit.storage.bucket.settings import read_store_settings
from tests.utils.seaweedfs import ACCESS_KEY, SECRET_KEY


@pytest.fixture
def shards_url(checkpoint, make_shards, get_uploaded_url):
    return get_uploaded_url(make_shards(checkpoint("llama"), 2))


@pytest.fixture
def no_keys(shards_url, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    "endpoint_setting",
    ["endpoint_url = {}", "services = local\n[services local]\ns3 =\n  endpoint_url = {}"],
)
def test_profile_gives_keys_region_and_endpoint(
    endpoint_setting, shards_url, no_keys, proxy, tmp_path, monkeypatch
):
    (tmp_path / "config").write_text(
        f"[profile team]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
        f"region = eu-west-3\n{endpoint_setting.format(proxy.url)}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert shardkit.inspect(shards_url).tp == 2
    assert "/eu-west-3/" in proxy.requests[-1].headers["Authorization"]
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    shardkit.inspect(shards_url)
    assert "/eu-north-1/" in proxy.requests[-1].headers["Authorization"]


def test_service_endpoint_variable_takes_precedence(shards_url, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    assert shardkit.inspect(shards_url).tp == 2 and proxy.requests


def test_requests_are_unsigned_only_on_request(shards_url, no_keys, proxy, monkeypatch):
    with pytest.raises(ShardkitError, match="no AWS credentials"):
        shardkit.inspect(shards_url)
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    with pytest.raises(ShardkitError, match="denied"):
        shardkit.inspect(shards_url)
    assert [request.headers["Authorization"] for request in proxy.requests] == [None]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("AWS_SECRET_ACCESS_KEY", "dummy-wrong", "denied .403 SignatureDoesNotMatch"),
        ("AWS_PROFILE", "absent", "profile .absent. could not be found"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:1", "starts with https://"),
    ],
)
def test_wrong_setting_is_named(name, value, message, shards_url, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ShardkitError, match=message) as caught:
        shardkit.inspect(shards_url)
    assert "dummy" not in str(caught.value)


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_other_clouds_send_their_credential_and_never_print_it(scheme, proxy, monkeypatch):
    monkeypatch.setenv("GOOGLE_BASE_URL", proxy.url)
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "dummy-token")
    monkeypatch.setenv("AZURE_MSI_ENDPOINT", os.environ["AWS_METADATA_ENDPOINT"])
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING",
        f"AccountName=team;BlobEndpoint={proxy.url};SharedAccessSignature=sv=1&sig=dummy-token",
    )
    for fault, message in [(403, "denied"), ("drop", "connection failed")]:
        proxy.fault = lambda _, fault=fault: fault
        with pytest.raises(ShardkitError, match=message) as caught:
            shardkit.inspect(f"{scheme}://models/shards")
        assert "dummy" not in str(caught.value)
    assert "dummy-token" in f"{proxy.requests[0].path} {proxy.requests[0].headers}"


@pytest.mark.parametrize(
    ("connection_string", "expected"),
    [
        (
            "BlobEndpoint=https://team.blob.invalid/;SharedAccessSignature=sv=1&sig=dummy",
            {"endpoint": "https://team.blob.invalid/", "sas_key": "sv=1&sig=dummy"},
        ),
        (
            "DefaultEndpointsProtocol=https;AccountName=team;AccountKey=a==;EndpointSuffix=invalid",
            {"endpoint": "https://team.blob.invalid", "account_key": "a=="},
        ),
    ],
    ids=["signature", "national cloud"],
)
def test_azure_connection_string_gives_account_and_endpoint(
    connection_string, expected, monkeypatch
):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string)
    assert read_store_settings("az") == {"config": {"account_name": "team", **expected}}


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "shardkit.storage.bucket.client", raising=False)
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(ShardkitError, match=r"obstore.*shardkit\[buckets\]"):
        shardkit.load("s3://models/shards")


def test_empty_endpoint_variable_is_named(shards_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "")
    with pytest.raises(ShardkitError, match="AWS_ENDPOINT_URL_S3 is empty"):
        shardkit.inspect(shards_url)
