"""One commit of a Hub repository, read through the standard cache."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path, PurePosixPath
from uuid import uuid4

from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    get_cached_repo_tree,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    httpx,
    paginate,
)

from shardkit.errors import ShardkitError
from shardkit.limits import MAX_JSON_BYTES, READ_BUFFER_BYTES
from shardkit.storage.base import FileDigest
from shardkit.storage.hub.errors import HubUnreachableError, call_with_retry, translate_hub_errors
from shardkit.storage.hub.timeouts import cap_timeouts
from shardkit.storage.remote import RemoteStorage

_MAX_EMPTY_RESPONSES = 5


class HubRepository(RemoteStorage):
    download_thread_count = 4

    def __init__(self, repo_id: str, revision: str | None, *, commit: str | None = None) -> None:
        """List the files at `revision`, or at `commit` if `revision` is already resolved."""
        cap_timeouts()
        self.uri = repo_id
        self.id = repo_id
        self._revision = revision or constants.DEFAULT_REVISION
        self._prefix = ""
        self._api = HfApi()
        get_model_info = partial(
            self._api.model_info,
            repo_id,
            revision=commit or revision,
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
        )
        self.commit = call_with_retry(
            repo_id, "find a directory or reach the Hub for", get_model_info
        ).sha
        with translate_hub_errors(repo_id, "list the files in"):
            self._set_files({file.path: file for file in self._list_files()})

    def open_subdirectory(self, name: str) -> "HubRepository":
        prefix = f"{name}/"
        files = {
            path.removeprefix(prefix): file
            for path, file in self._files.items()
            if path.startswith(prefix)
        }
        if not files:
            raise ShardkitError(f"{self.id} has no subfolder {name} at commit {self.commit}.")
        subdirectory = copy(self)
        subdirectory._prefix = self._prefix + prefix
        subdirectory._set_files(files)
        return subdirectory

    def _list_files(self) -> list[RepoFile]:
        """Return the files at every depth. `HfApi.list_repo_tree` would send no timeout."""
        url = f"{self._api.endpoint}/api/models/{self.id}/tree/{self.commit}"
        items = paginate(
            url, {"recursive": True}, build_hf_headers(), timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
        return [RepoFile(**item) for item in items if item["type"] == "file"]

    def _set_files(self, files: dict[str, RepoFile]) -> None:
        self._files = files
        self.sizes = {name: file.size for name, file in files.items()}
        self._file_headers: dict[str, bytes] = {}
        self.sha256 = {name: file.lfs.sha256 for name, file in files.items() if file.lfs}
        self.directories = {name.partition("/")[0] for name in files if "/" in name}

    def scan_directory(self, directory: PurePosixPath, *, recursive: bool = False) -> None:
        """Do nothing, because the listing already has the files at every depth."""

    def get_digests(self, names: Iterable[str]) -> dict[str, FileDigest]:
        return {
            name: FileDigest(
                self.id, str(self.commit), self._prefix + name, self.sizes[name], sha256
            )
            for name in names
            if (sha256 := self.sha256.get(name))
        }

    def get_file_versions(self, names: Iterable[str]) -> dict[str, object]:
        return {name: (self.commit, self._prefix, self.sha256.get(name)) for name in names}

    def list_changed_files(self, names: Iterable[str]) -> list[str]:
        return []

    def get_cached_path(self, name: str) -> Path | None:
        path = try_to_load_from_cache(self.id, self._prefix + name, revision=self.commit)
        return Path(path) if isinstance(path, str) else None

    def download(self, name: str, directory: Path | None = None) -> Path:
        """The cache has a lock, so each file is downloaded there once per machine."""
        name = self._prefix + name
        call = partial(
            self._api.hf_hub_download, self.id, name, revision=self.commit, local_dir=directory
        )
        return Path(str(call_with_retry(self.id, f"download {name} from", call)))

    def write_cache_ref(self, *, replace: bool = True) -> None:
        """Record in the cache the commit of the branch or tag, for offline use.

        The client records it only for a download by branch name, and the branch may have advanced.
        """
        name = self._revision
        ref_path = _get_cache_directory(self.id) / "refs" / name
        if name != self.commit and (replace or not ref_path.exists()):
            with suppress(OSError):
                ref_path.parent.mkdir(parents=True, exist_ok=True)
                temporary_path = _get_cache_directory(self.id) / f".ref-{uuid4().hex}"
                temporary_path.write_text(self.commit or "")
                temporary_path.replace(ref_path)

    def read(self, name: str, offset: int, length: int) -> bytes:
        """Return a byte range of the file.

        Bytes read from the start of a file are cached, and `stream` reuses them. A header is
        therefore fetched once, and the header that was parsed is the one that is hashed.
        """
        data = b"".join(self.stream(name, offset, length))
        header = self._file_headers.get(name, b"")
        if offset <= len(header) < offset + len(data) <= MAX_JSON_BYTES:
            self._file_headers[name] = header[:offset] + data
        return data

    def stream(self, name: str, offset: int, length: int) -> Iterator[bytes]:
        """Yield a byte range of the file. An interrupted response is resumed where it ended."""
        stop = min(offset + length, self.sizes.get(name, offset + length))
        with translate_hub_errors(self.id, f"read {name} from"):
            if cached := self.get_cached_path(name):
                with cached.open("rb", READ_BUFFER_BYTES) as file:
                    file.seek(offset)
                    yield file.read(max(stop - offset, 0))
                return
            if header := self._file_headers.get(name, b"")[offset:stop]:
                yield header
                offset += len(header)
            empty_response_count = 0
            while offset < stop:
                previous_offset = offset
                for data in self._request_range(name, offset, stop):
                    offset += len(data)
                    yield data
                empty_response_count = empty_response_count + 1 if offset == previous_offset else 0
                if empty_response_count == _MAX_EMPTY_RESPONSES:
                    raise HubUnreachableError(
                        f"Cannot read {name} from {self.id}: the connection was interrupted "
                        f"{_MAX_EMPTY_RESPONSES} times in a row. Run the command again."
                    )

    def _request_range(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        """Yield as much of the range as one response delivers.

        The client retries 429s, 5xxs and connection failures, but does not validate ranges.
        """
        url = hf_hub_url(
            self.id, self._prefix + name, revision=self.commit, endpoint=self._api.endpoint
        )
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET",
            url,
            headers=build_hf_headers() | headers,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            hf_raise_for_status(response)
            content_range = (
                response.headers.get("Content-Range", "") if response.status_code == 206 else ""
            )
            is_full_file = response.status_code == 200 and (start, stop) == (
                0,
                self.sizes.get(name),
            )
            if not (is_full_file or content_range.startswith(f"bytes {start}-")):
                raise ShardkitError(
                    f"The server ignored a range request for {name}. Download the model with "
                    f"`hf download {self.id}` and run the command again."
                )
            try:
                for data in response.iter_bytes():
                    yield data[: stop - start]
                    if (start := start + len(data)) > stop:
                        return
            except httpx.RequestError:  # The connection dropped; `stream` requests the rest.
                return


def _get_cache_directory(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo_id.replace('/', '--')}")


def find_cached_snapshot(repo_id: str, revision: str | None) -> Path | None:
    """Return the cache's directory for `revision`, if it has one."""
    cache_directory = _get_cache_directory(repo_id)
    commit = revision or constants.DEFAULT_REVISION
    with suppress(OSError):
        commit = (cache_directory / "refs" / commit).read_text()
    snapshot = cache_directory / "snapshots" / commit
    return snapshot if snapshot.exists() else None


def read_cached_listing(repo_id: str, commit: str) -> dict[str, int] | None:
    """Return the size of each file in `commit`, or None if no listing is cached.

    `snapshot_download` caches the listing.
    """
    try:
        return {file.path: file.size for file in get_cached_repo_tree(repo_id, revision=commit)}
    except CachedRepoTreeNotFoundError:
        return None
