"""Plug-ins through which other engines read shards."""
