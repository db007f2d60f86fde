"""Staging, writing and committing output directories."""
