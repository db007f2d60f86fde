"""Validating a transformers checkpoint and indexing its tensors. Independent of TP."""
