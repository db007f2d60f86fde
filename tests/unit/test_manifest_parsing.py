"""Validation of shardkit.json."""

import re

import pytest

from shardkit import ShardkitError
from shardkit.shards.manifest import parse_manifest


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"format_version":1', b'"format_version":99', "Upgrade shardkit"),
        (b'"axis":0', b'"axis":1', "own digest"),
        (b"{", b"", "not a valid JSON manifest"),
    ],
)
def test_modified_manifest_is_rejected(old, new, message, shards):
    data = (shards / "shardkit.json").read_bytes().replace(old, new, 1)
    with pytest.raises(ShardkitError, match=re.escape(message)):
        parse_manifest(data)
