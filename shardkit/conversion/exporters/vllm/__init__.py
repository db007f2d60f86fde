"""vLLM's `sharded_state` format."""
