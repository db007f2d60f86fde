"""Checking a source's files against the SHA-256 that the Hub lists for them."""

import hashlib
from collections.abc import Iterator, Mapping

from shardkit.errors import ShardkitError, wrap_errors
from shardkit.storage.base import FileDigest as FileDigest
from shardkit.storage.base import Storage
from shardkit.utils.thread_pool import get_cores_per_rank, run_in_threads


def check_cached_files(storage: Storage, digests: Mapping[str, FileDigest]) -> None:
    """Verify the files that are on this machine. `DownloadBuffer` verifies streamed files."""

    def check_files(names: Iterator[str]) -> None:
        for name in names:
            if (path := storage.get_cached_path(name)) is None:
                continue
            with wrap_errors(f"Cannot read {name}", OSError), path.open("rb") as file:
                actual = hashlib.file_digest(file, "sha256").hexdigest()
            if actual != (expected := digests[name]).sha256:
                raise ShardkitError(
                    f"{path} has SHA-256 {actual}; the Hub lists {expected.sha256}. Replace it "
                    f"with `hf download {expected.repo_id} {expected.path} --revision "
                    f"{expected.commit} --force-download`."
                )

    run_in_threads(digests, check_files, get_cores_per_rank())
