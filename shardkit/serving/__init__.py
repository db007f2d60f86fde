"""Rank worker processes, and the daemon that they can fork from."""
