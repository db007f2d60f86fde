"""The objects that a write keeps beside the shards in a bucket until it has finished."""

from shardkit.shards.checksums import compute_content_digest
from shardkit.shards.manifest import FileRecord
from shardkit.shards.writer.staging import STAGING_DIRECTORY


def get_replacement_name(record: FileRecord) -> str:
    """Return the name under which an auxiliary file waits to replace one with other content.

    Such a file cannot be replaced atomically with the manifest, so a reader tries this name first.
    """
    return f"{STAGING_DIRECTORY}/replacements/{compute_content_digest(record.checksums)}"
