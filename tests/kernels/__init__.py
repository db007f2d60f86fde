"""Tests of the fused kernels, on a GPU or with a fake op."""
