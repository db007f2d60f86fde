"""Tests that need SeaweedFS. tests/integration/test_buckets.py runs them in its namespace."""
