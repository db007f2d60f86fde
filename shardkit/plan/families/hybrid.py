"""Hybrids of attention and recurrent mixers whose `base_model_tp_plan` omits large modules."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from shardkit.plan.attention_block import Attention, Layout
from shardkit.plan.blocks import MLP, Embedding, Experts
from shardkit.plan.families.llama import (
    CROSS_HEAD_NORM_GQA,
    EXPERTS,
    GATED_MLP,
    GQA,
    OPTIONAL_GATED_MLP,
)
from shardkit.plan.family import Block, Declaration, Family
from shardkit.plan.mixers import find_mixers
from shardkit.plan.model_spec import ModelSpec


def _create_family(model_spec: ModelSpec, blocks: Iterable[Block]) -> Family:
    return Family((*blocks, *find_mixers(model_spec)))


def _declare_hybrid(*blocks: Block) -> Callable[[ModelSpec], Family]:
    """Return the declaration of a family that has `blocks` and the model's mixers."""
    return lambda model_spec: _create_family(model_spec, blocks)


def create_kimi_linear_family(model_spec: ModelSpec) -> Family:
    """A layer's `self_attn` is either latent attention, which may be gated, or a mixer."""
    input_names = ("q_proj", "q_b_proj", "kv_b_proj", "g_proj")
    blocks: list[Block] = [
        OPTIONAL_GATED_MLP,
        EXPERTS,
        replace(OPTIONAL_GATED_MLP, path="layers.*.mlp.shared_experts"),
    ]
    for path in model_spec.find_modules("layers.*.self_attn"):
        children = model_spec.modules[path].children
        if "kv_b_proj" in children:
            inputs: dict[str, Layout] = {name: "query" for name in input_names if name in children}
            blocks.append(
                Attention(
                    path.removeprefix(model_spec.prefix),
                    inputs,
                    "o_proj",
                    "v_head_dim",
                    follows={"num_heads": "heads"},
                )
            )
    return _create_family(model_spec, blocks)


def create_qwen4_moe_family(model_spec: ModelSpec) -> Family:
    """The sparse-attention indexer selects tokens for all heads, so it is replicated."""
    family = _create_family(
        model_spec,
        (
            GQA,
            EXPERTS,
            replace(GATED_MLP, path="layers.*.mlp.shared_expert"),
            Embedding("layers.*.ple.ple_embedding.ngram_embedding", optional=True),
        ),
    )
    # The n-gram embedding needs token ids. Given only `inputs_embeds`, the model recovers them by
    # searching the token embedding's weight.
    return replace(family, split_vocabulary=not model_spec.config["ple_layer_ids"])


# Each Nemotron-H layer has one module, `mixer`, which is attention, an MLP, experts or Mamba 2.
_NEMOTRON_H_MLP = MLP("layers.*.mixer", ("up_proj",), "down_proj", optional=True)
NEMOTRON_H = _declare_hybrid(
    replace(GQA, path="layers.*.mixer"),
    _NEMOTRON_H_MLP,
    replace(_NEMOTRON_H_MLP, path="layers.*.mixer.shared_experts"),
    Experts("layers.*.mixer.experts", optional=True),
)

GRANITE_HYBRID = _declare_hybrid(
    GQA,
    MLP("layers.*.shared_mlp", ("input_linear",), "output_linear", packed=True),
    Experts("layers.*.block_sparse_moe.experts", optional=True),
)

FAMILIES: dict[str, Declaration] = {
    "nemotron_h": NEMOTRON_H,
    "granitemoehybrid": GRANITE_HYBRID,
    "falcon_h1": _declare_hybrid(GQA, replace(GATED_MLP, path="layers.*.feed_forward")),
    "olmo_hybrid": _declare_hybrid(CROSS_HEAD_NORM_GQA, GATED_MLP),
    "kimi_linear": create_kimi_linear_family,
    "bailing_hybrid": create_kimi_linear_family,
    "qwen4_text": _declare_hybrid(GQA, GATED_MLP),
    "qwen4_moe_text": create_qwen4_moe_family,
    "qwen4_exp_text": create_qwen4_moe_family,
}
