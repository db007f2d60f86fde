"""Decoder layers on DeepSpeed's fused CUDA kernels, over the TP layers' weights."""
