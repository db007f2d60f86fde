"""Conversion of user-supplied locations to local paths."""

import os
import re
from pathlib import Path

from shardkit.errors import ShardkitError

# `Path("s3://bucket")` collapses the slashes to "s3:/bucket", so one slash is enough to match.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):/")


def parse_local_path(location: str | os.PathLike[str]) -> Path:
    """Return `location` as a path with `~` expanded, and reject a URL."""
    if url := _URL.match(os.fspath(location)):
        # Only the scheme is quoted, because the rest of a URL may contain credentials.
        raise ShardkitError(
            f"{url[1]}:// URLs are not supported here. Use a local directory or, where a command "
            "takes one, a Hub id such as NAMESPACE/NAME or an s3://, gs:// or az:// URL."
        )
    return Path(location).expanduser()


def get_build_cache_directory() -> Path:
    """Return the directory in which compiled GPU code is kept."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache_directory / "torch_extensions")
    return root / "shardkit"
