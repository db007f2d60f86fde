"""The engine, its tensor-parallel layers and fused kernels, and ZeRO-3."""
