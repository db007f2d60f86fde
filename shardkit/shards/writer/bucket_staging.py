"""Staging in a bucket, which has no lock and no rename.

A journal entry is written before each object that is created outside the staging prefix. An
interrupted command resumes from the entries, and only objects that an entry or a manifest lists are
ever replaced or deleted.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePosixPath
from uuid import uuid4

from pydantic import TypeAdapter, ValidationError

from shardkit.errors import ShardkitError, format_names
from shardkit.shards.checksums import compute_checksum
from shardkit.shards.manifest import FileName, FileRecord
from shardkit.shards.writer.staging import STAGING_DIRECTORY
from shardkit.storage.bucket.errors import ObjectNotFoundError
from shardkit.storage.bucket.storage import BucketStorage
from shardkit.storage.bucket.url import BucketUrl

_ENTRY_SCHEMA = TypeAdapter(dict[FileName, FileRecord])
_ENTRY_SUFFIX = ".json"
# The entry of an upload has the same stem as its temporary object, and sorts before it.
_UPLOAD_SUFFIX = ".upload"


class BucketStaging:
    def __init__(self, url: BucketUrl, job_id: str) -> None:
        self.url = url
        self.job_id = compute_checksum(job_id.encode())
        self.job_prefix = f"{STAGING_DIRECTORY}/{self.job_id}/"
        self.storage = BucketStorage.from_url(url)
        self.client = self.storage.client
        # The journal is read after the listing, so it has an entry for each staged object in it.
        self.staged_names = set(self.client.list_tree(STAGING_DIRECTORY))
        self.journal = self.read_journal(self.staged_names)

    def read_journal(self, staged_names: Iterable[str]) -> dict[str, dict[str, FileRecord]]:
        """Return the entries among `staged_names`, by name."""
        journal = {}
        for name in staged_names:
            if name.endswith(_ENTRY_SUFFIX):
                with suppress(ObjectNotFoundError, ValidationError):
                    data = bytes(self.client.read(name).data)
                    journal[name] = _ENTRY_SCHEMA.validate_json(data)
        return journal

    def write_entry(self, records: Mapping[str, FileRecord], stem: str | None = None) -> None:
        name = (stem or f"{self.job_prefix}{uuid4().hex}") + _ENTRY_SUFFIX
        self.staged_names.add(name)
        self.journal[name] = dict(records)
        self.client.write(name, _ENTRY_SCHEMA.dump_json(self.journal[name]))

    def iter_records(self, prefix: str = "") -> Iterator[tuple[str, FileRecord]]:
        """Yield the objects in the journal entries whose names start with `prefix`."""
        for name, entry in self.journal.items():
            if name.startswith(prefix):
                yield from entry.items()

    def create_upload_name(self) -> str:
        name = f"{self.job_prefix}upload-{uuid4().hex}{_UPLOAD_SUFFIX}"
        self.staged_names.add(name)
        return name

    def move_upload(self, upload_name: str, name: str, record: FileRecord) -> None:
        self.write_entry({name: record}, upload_name.removesuffix(_UPLOAD_SUFFIX))
        self.client.copy(upload_name, name, record.size)
        self.client.delete([upload_name])
        self.staged_names.discard(upload_name)

    def list_finished_uploads(self) -> dict[str, FileRecord]:
        """Return the objects that earlier runs of this job have moved to their final names."""
        return {
            name: record
            for entry_name, entry in self.journal.items()
            if entry_name.startswith(f"{self.job_prefix}upload-")
            and entry_name.removesuffix(_ENTRY_SUFFIX) + _UPLOAD_SUFFIX not in self.staged_names
            for name, record in entry.items()
            if self.get_listed_size(name) == record.size
        }

    def get_listed_size(self, name: str) -> int | None:
        self.storage.scan_directory(PurePosixPath(name).parent)
        return self.storage.sizes.get(name)

    def check_empty(self) -> None:
        """Raise if the prefix has objects that the journal does not list."""
        names = {name.partition("/")[0] for name, _ in self.iter_records()} | {STAGING_DIRECTORY}
        foreign_names = {name for name in self.storage.sizes if "/" not in name} - names
        foreign_names.update(filter(self._has_objects, self.storage.directories - names))
        if foreign_names:
            raise ShardkitError(
                f"{self.url} is not empty ({format_names(foreign_names)}). "
                "Choose a new or empty prefix."
            )

    def _has_objects(self, directory: str) -> bool:
        """Some servers list a directory after its last object is deleted."""
        objects, subdirectories = self.client.list_directory(directory)
        return bool(objects) or any(map(self._has_objects, subdirectories))
