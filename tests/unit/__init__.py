"""Tests that run in one process, with no network and no ranks."""
