"""Tests on real rank processes."""
