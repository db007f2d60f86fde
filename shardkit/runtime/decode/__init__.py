"""Replaying the decode steps of `generate` as CUDA graphs."""
