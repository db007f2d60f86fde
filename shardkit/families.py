"""The classes for declaring a custom model family. See `shardkit.register_family`."""

from shardkit.plan.attention_block import Attention
from shardkit.plan.blocks import MLP, BatchedExperts, Embedding, Experts
from shardkit.plan.family import Family

__all__ = ["MLP", "Attention", "BatchedExperts", "Embedding", "Experts", "Family"]
