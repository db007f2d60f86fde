"""Committing shards in a bucket: a reader opens either the old or the new shards.

The conditional write of the manifest is the commit point, so one of two writers wins. Parts have
their final names before it, which is safe because a name contains the content's digest. Auxiliary
files have no such names: until the commit, one that would change the old shards is staged where a
reader of the new manifest finds it (`get_replacement_name`).
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING

from shardkit.errors import NotResumableError, ShardkitError
from shardkit.shards.bucket_layout import get_replacement_name
from shardkit.shards.manifest import MANIFEST_FILE, FileRecord, Manifest, is_part, parse_manifest
from shardkit.shards.reader.remote_reader import BucketShardReader
from shardkit.shards.reader.shard_reader import check_unambiguous, list_checkpoint_weights
from shardkit.shards.writer.bucket_staging import BucketStaging
from shardkit.shards.writer.ownership import create_record, reject_foreign_files
from shardkit.shards.writer.staging import STAGING_DIRECTORY
from shardkit.storage.bucket.errors import BucketError, ObjectChangedError, ObjectNotFoundError
from shardkit.storage.bucket.url import BucketUrl

if TYPE_CHECKING:
    from shardkit.storage.bucket.client import ObjectContent

_JOB_METADATA_KEY = "shardkitjob"  # Azure allows only an identifier.


class BucketTransaction:
    """A context manager for one attempt to write shards to `url`.

    If another process commits the same job first, the error that this causes is suppressed.
    """

    committed_manifest: Manifest
    """Set by `commit`, or when that error is suppressed."""

    def __init__(self, url: BucketUrl, job_id: str) -> None:
        self.staging = BucketStaging(url, job_id)
        has_manifest = MANIFEST_FILE in self.staging.storage.sizes
        if not has_manifest and MANIFEST_FILE in self.staging.client.list_directory("")[0]:
            # Another process has just committed, and deleted the journal of the listed objects.
            self.staging = BucketStaging(url, job_id)
        self.existing: BucketShardReader | None = None
        self._client = self.staging.client
        self._has_committed = False
        self._previous = None
        storage = self.staging.storage
        if MANIFEST_FILE not in storage.sizes:
            self.staging.check_empty()
            return
        check_unambiguous(storage.uri, storage.sizes)
        self._previous = self._client.read(MANIFEST_FILE)
        self.existing = BucketShardReader(storage.open_subdirectory(""))
        self.existing.fetch([])

    def __enter__(self) -> "BucketTransaction":
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        _: TracebackType | None,
    ) -> bool:
        if isinstance(error, NotResumableError):
            with suppress(BucketError):
                self._discard_job()
        # The winner changes and deletes objects, so a conflict can cause any error except a
        # network failure.
        may_be_conflict = isinstance(error, ShardkitError) and type(error) is not BucketError
        if not may_be_conflict or self._has_committed:
            return False
        if (winner := self._read_changed_manifest()) is None:
            return False
        self._discard_job()
        if not self._is_from_same_job(winner):
            raise ShardkitError(
                f"Another process wrote shards to {self.staging.url} first, and they are "
                "unchanged. Use --force to replace them, or choose another prefix."
            ) from None
        self.committed_manifest = parse_manifest(bytes(winner.data))[0]
        return True

    @property
    def is_same_job(self) -> bool:
        """Whether this job wrote the existing manifest."""
        return self._previous is not None and self._is_from_same_job(self._previous)

    def _is_from_same_job(self, manifest: "ObjectContent") -> bool:
        return manifest.metadata.get(_JOB_METADATA_KEY) == self.staging.job_id

    def check_replaceable(self, auxiliary_files: Iterable[str]) -> None:
        """Raise if the commit would replace or delete a file that a user created or edited."""
        known_records = [*self.staging.iter_records(), *self._get_previous_records().items()]
        names = {*auxiliary_files, *(name for name, _ in known_records if not is_part(name))}
        # The weights of an interrupted merge are too large to read, and only the journal has them.
        names.difference_update(list_checkpoint_weights(names))
        unknown_records = {(name, record) for name in names if (record := self._read_record(name))}
        unknown_records.difference_update(known_records)
        if unknown_records:  # Another process may have written them after the journal was read.
            staged_names = self._client.list_tree(STAGING_DIRECTORY)
            for entry in self.staging.read_journal(staged_names).values():
                unknown_records.difference_update(entry.items())
        reject_foreign_files(self.staging.url, [name for name, _ in unknown_records])

    def commit(self, manifest_bytes: bytes, auxiliary_files: Mapping[str, bytes]) -> None:
        """Call after the parts are uploaded."""
        manifest = parse_manifest(manifest_bytes)[0]
        self.staging.write_entry({name: manifest.files[name] for name in auxiliary_files})
        # If this process is killed after the commit, a later one still knows what to delete.
        self.staging.write_entry(self._get_previous_records())
        for name, data in auxiliary_files.items():
            self._stage_auxiliary_file(name, data, manifest.files[name])
        self._check_parts_exist(manifest)
        try:
            self._client.write_conditionally(
                MANIFEST_FILE,
                manifest_bytes,
                expected=self._previous.info if self._previous else None,
                metadata={_JOB_METADATA_KEY: self.staging.job_id},
            )
        except ObjectChangedError:
            # The write also fails if it is a retry and the first attempt succeeded.
            if self._client.read(MANIFEST_FILE).data != manifest_bytes:
                raise
        self._has_committed = True
        self.committed_manifest = manifest
        self._complete_commit(manifest, "")

    def complete_interrupted_commit(self) -> None:
        """Call if `existing` is already this job's result."""
        if self.existing and self.is_same_job:
            # Any other job may have begun after the commit, and may still be running.
            self._complete_commit(self.existing.manifest, self.staging.job_prefix)

    def _stage_auxiliary_file(self, name: str, data: bytes, record: FileRecord) -> None:
        if self.existing is None:
            with suppress(ObjectChangedError):
                self._client.write_conditionally(name, data, expected=None)
                return
        if self._read_record(name) != record:
            self.staging.staged_names.add(get_replacement_name(record))
            self._client.write(get_replacement_name(record), data)

    def _check_parts_exist(self, manifest: Manifest) -> None:
        """Another writer may have deleted parts that it considered abandoned."""
        parts = set(filter(is_part, manifest.files))
        for directory in {name.partition("/")[0] for name in parts}:
            parts -= self._client.list_directory(directory)[0].keys()
        if parts:
            raise ObjectNotFoundError(
                f"{min(parts)} was deleted from {self.staging.url}. Run the command again."
            )

    def _complete_commit(self, manifest: Manifest, journal_prefix: str) -> None:
        """Move the replacements, and delete what the entries under `journal_prefix` list."""
        staged_names = self.staging.staged_names
        deleted_names = {name for name in staged_names if name.startswith(journal_prefix)}
        for name in manifest.auxiliary_files:
            if (replacement := get_replacement_name(manifest.files[name])) in staged_names:
                with suppress(ObjectNotFoundError):  # A second run of this job has moved it.
                    self._client.write(name, bytes(self._client.read(replacement).data))
                deleted_names.add(replacement)
        if deleted_names:
            self._delete_unlisted(journal_prefix, deleted_names)

    def _discard_job(self) -> None:
        prefix = self.staging.job_prefix
        names = {name for name in self.staging.staged_names if name.startswith(prefix)}
        self._delete_unlisted(prefix, names)
        unused_records = {record for _, record in self.staging.iter_records(prefix)}
        unused_records -= set(self._read_current_records().values())
        replacements = self.staging.staged_names & set(map(get_replacement_name, unused_records))
        self._client.delete(sorted(replacements))

    def _delete_unlisted(self, journal_prefix: str, staged_names: Collection[str]) -> None:
        """Delete the journal's objects that the current manifest lacks, then `staged_names`."""
        names = {name for name, _ in self.staging.iter_records(journal_prefix)}
        names -= self._read_current_records().keys()
        self._client.delete([*sorted(names), *sorted(staged_names)])

    def _read_current_records(self) -> dict[str, FileRecord]:
        with suppress(ObjectNotFoundError):
            return parse_manifest(bytes(self._client.read(MANIFEST_FILE).data))[0].files
        return {}

    def _read_changed_manifest(self) -> "ObjectContent | None":
        with suppress(BucketError):
            current = self._client.read(MANIFEST_FILE)
            if self._previous is None or current.data != self._previous.data:
                return current
        return None

    def _get_previous_records(self) -> dict[str, FileRecord]:
        return self.existing.manifest.files if self.existing else {}

    def _read_record(self, name: str) -> FileRecord | None:
        with suppress(ObjectNotFoundError):
            return create_record(self._client.read(name).data)
        return None
