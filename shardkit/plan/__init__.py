"""Model families, partition arithmetic and the sharding plan. Uses no I/O and no torch."""
