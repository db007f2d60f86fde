"""GPT-2, GPT-Neo, GPT-NeoX, GPT-J, OPT and BLOOM, for which DeepSpeed's kernels were written."""

from shardkit.plan.attention_block import Attention
from shardkit.plan.blocks import MLP
from shardkit.plan.families.llama import QKV
from shardkit.plan.family import Declaration, DecoderLayerSpec, Family, KernelSpec
from shardkit.plan.model_spec import ModelSpec

GPT2 = Family(
    (
        Attention(
            "h.*.attn",
            {"c_attn": "packed"},
            "c_proj",
            follows={"num_heads": "heads", "split_size": "width"},
        ),
        MLP("h.*.mlp", ("c_fc",), "c_proj"),
    ),
    KernelSpec(
        "h.*",
        "ln_1",
        "ln_2",
        lambda config, layer: DecoderLayerSpec(
            config.activation_function, scale=layer.attn.scaling
        ),
    ),
)

GPT_NEO = Family(
    (
        Attention("h.*.attn.attention", QKV, "out_proj", follows={"num_heads": "heads"}),
        MLP("h.*.mlp", ("c_fc",), "c_proj"),
    ),
    KernelSpec(
        "h.*",
        "ln_1",
        "ln_2",
        lambda config, layer: DecoderLayerSpec(
            config.activation_function,
            scale=1.0,
            window=config.window_size if layer.attn.attention_type == "local" else None,
        ),
    ),
)

GPT_NEOX = Family(
    (
        Attention("layers.*.attention", {"query_key_value": "query"}, "dense", "head_size"),
        MLP("layers.*.mlp", ("dense_h_to_4h",), "dense_4h_to_h"),
    ),
    KernelSpec(
        "layers.*",
        "input_layernorm",
        "post_attention_layernorm",
        lambda config, _: DecoderLayerSpec(
            config.hidden_act, order="parallel" if config.use_parallel_residual else "sequential"
        ),
    ),
)

GPTJ = Family(
    (
        Attention("h.*.attn", QKV, "out_proj", follows={"num_attention_heads": "heads"}),
        MLP("h.*.mlp", ("fc_in",), "fc_out"),
    ),
    KernelSpec(
        "h.*",
        "ln_1",
        "ln_1",
        lambda config, layer: DecoderLayerSpec(
            config.activation_function,
            order="parallel",
            paired_rotary=config.rotary_dim,
            unsupported_reason=None if config.rotary_dim else "a rotary_dim of None",
        ),
    ),
)

OPT = Family(
    (
        Attention("decoder.layers.*.self_attn", QKV, "out_proj", follows={"num_heads": "heads"}),
        MLP("decoder.layers.*", ("fc1",), "fc2"),
    ),
    KernelSpec(
        "decoder.layers.*",
        "self_attn_layer_norm",
        "final_layer_norm",
        lambda config, layer: DecoderLayerSpec(
            config.activation_function,
            order="sequential" if config.do_layer_norm_before else "post-norm",
            mlp=lambda hidden_states: layer.fc2(layer.activation_fn(layer.fc1(hidden_states))),
            unsupported_reason=None
            if config.layer_norm_elementwise_affine
            else "norms with no weights",
        ),
    ),
)


def create_bloom_family(model_spec: ModelSpec) -> Family:
    if model_spec.config["slow_but_exact"] and model_spec.config["pretraining_tp"] > 1:
        raise model_spec.create_mismatch_error(
            "slow_but_exact in config.json bypasses its linear layers"
        )
    residual_option = "apply_residual_connection_post_layernorm"
    return Family(
        (
            Attention(
                "h.*.self_attention",
                {"query_key_value": "query"},
                "dense",
                follows={"num_heads": "heads"},
                per_head_arguments={"alibi": 0},
            ),
            MLP("h.*.mlp", ("dense_h_to_4h",), "dense_4h_to_h"),
        ),
        KernelSpec(
            "h.*",
            "input_layernorm",
            "post_attention_layernorm",
            lambda *_: DecoderLayerSpec(
                "gelu_new",
                unsupported_reason=residual_option if model_spec.config[residual_option] else None,
            ),
        ),
    )


FAMILIES: dict[str, Declaration] = {
    "bloom": create_bloom_family,
    "gpt2": GPT2,
    "gpt_neo": GPT_NEO,
    "gpt_neox": GPT_NEOX,
    "gptj": GPTJ,
    "opt": OPT,
}
