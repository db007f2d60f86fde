"""Tensor-parallel layers, and checks that all ranks make the same calls."""
