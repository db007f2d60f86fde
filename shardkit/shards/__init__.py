"""The shard format: manifest, checksums, reader and writer. Independent of any model."""
