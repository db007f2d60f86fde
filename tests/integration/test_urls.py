"""A URL is never interpreted as a local path, and a credential in one is never repeated."""

from pathlib import Path

import pytest

import shardkit
from shardkit import ShardkitError

# Each takes the URL and a directory of valid shards.
COMMANDS = {
    "convert to": lambda url, shards: shardkit.convert(shards, url, 1),
    "export to": lambda url, shards: shardkit.export(shards, url, 1),
    "merge to": lambda url, shards: shardkit.merge(shards, url),
    "pull to": lambda url, shards: shardkit.pull(str(shards), url),
    "convert from": lambda url, _: shardkit.convert(url, "out", 1),
    "export from": lambda url, _: shardkit.export(url, "out", 1),
    "merge from": lambda url, _: shardkit.merge(url, "out"),
    "pull from": lambda url, _: shardkit.pull(url, "out"),
    "push from": lambda url, _: shardkit.push(url, "org/shards"),
    "verify": lambda url, _: shardkit.verify(url),
    "verify against": lambda url, shards: shardkit.verify(shards, against=url),
    "inspect": lambda url, _: shardkit.inspect(url),
    "open_shard": lambda url, _: shardkit.open_shard(url),
    "load": lambda url, _: shardkit.load(url, device="cpu"),
    "load_zero3": lambda url, _: shardkit.load_zero3(
        url, {"train_batch_size": 1, "zero_optimization": {"stage": 3}}
    ),
    "generate": lambda url, _: shardkit.generate(url, "prompt"),
}


@pytest.mark.parametrize("command", [*COMMANDS, "doctor"])
def test_url_is_rejected_and_nothing_is_created(command, hub, shards, tmp_path, monkeypatch):
    working_directory = tmp_path / "working"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    # No URL here is valid, so no bucket is contacted.
    bucket_error = "not supported" if command == "export to" else "not of the form"
    for url, expected in [
        ("s3://key:se/secret@bucket/shards", bucket_error),
        (Path("gs://key:secret@bucket/shards"), bucket_error),
        ("az://container/shards?sig=secret", bucket_error),
        (hub.url.replace("//", "//user:secret@") + "/org/model", "http:// URLs are not supported"),
    ]:
        if command == "doctor":  # Reports the error as a check instead of raising it.
            message = str(shardkit.doctor(url)[-1])
        else:
            with pytest.raises(ShardkitError) as caught:
                COMMANDS[command](url, shards)
            message = str(caught.value)
        assert expected in message and "secret" not in message
    assert list(working_directory.iterdir()) == [] and hub.repos == {}
