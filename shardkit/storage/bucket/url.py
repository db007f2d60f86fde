"""Bucket URLs. Parsing one imports no client library."""

import os
import re
from dataclasses import dataclass, replace

from shardkit.errors import ShardkitError

# `Path("s3://bucket")` collapses the slashes to "s3:/bucket".
_SCHEME_PATTERN = re.compile(r"(s3|gs|az)://?")
_BUCKET_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


@dataclass(frozen=True)
class BucketUrl:
    scheme: str
    bucket: str
    prefix: str
    """The key prefix, with no leading or trailing slash."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.prefix}".rstrip("/")

    def __truediv__(self, name: str) -> "BucketUrl":
        return replace(self, prefix=f"{self.prefix}/{name}".strip("/"))


def is_bucket_url(location: str | os.PathLike[str]) -> bool:
    return bool(_SCHEME_PATTERN.match(os.fspath(location)))


def parse_bucket_url(location: str | os.PathLike[str]) -> BucketUrl:
    """The errors do not quote `location`, because an invalid one may contain a credential."""
    scheme, _, path = os.fspath(location).partition(":")
    bucket, _, prefix = path.lstrip("/").rstrip("/").partition("/")
    if not _BUCKET_PATTERN.fullmatch(bucket) or "?" in prefix:
        raise ShardkitError(
            f"The URL is not of the form {scheme}://BUCKET/PREFIX. Set credentials and the "
            "endpoint in environment variables, not in the URL."
        )
    if prefix and ({"", ".", ".."} & set(prefix.split("/")) or not prefix.isprintable()):
        raise ShardkitError(
            f"The prefix of the {scheme}:// URL has an empty, '.' or '..' component, or a control "
            "character. Remove it."
        )
    return BucketUrl(scheme, bucket, prefix)
