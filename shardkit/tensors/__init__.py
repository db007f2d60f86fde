"""Lazy tensors, the slice reader and the safetensors format."""
