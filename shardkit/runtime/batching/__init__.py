"""Generating for many requests at once: `generate_batch`, and the batchers of the server."""
