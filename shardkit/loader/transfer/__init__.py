"""Transfers from files to host and GPU memory."""
