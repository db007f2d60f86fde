"""Opening, validating and reading shard directories."""
