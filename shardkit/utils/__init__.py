"""Logging, threads, the page cache, and device and memory probes."""
