"""Families of encoders and encoder-decoders: BERT, T5, BART and Whisper."""

from dataclasses import replace

from shardkit.plan.attention_block import Attention
from shardkit.plan.blocks import MLP
from shardkit.plan.families.llama import QKV
from shardkit.plan.family import Declaration, Family
from shardkit.plan.model_spec import ModelSpec


def create_t5_family(model_spec: ModelSpec) -> Family:
    attention = Attention(
        "*.block.*.layer.*.SelfAttention",
        {"q": "query", "k": "kv", "v": "kv"},
        "o",
        "key_value_proj_dim",
        follows={"n_heads": "heads", "inner_dim": "width"},
        per_head={"relative_attention_bias.weight": 1},
    )
    cross_attention = replace(
        attention, path="*.block.*.layer.*.EncDecAttention", per_head={}, optional=True
    )
    mlp_inputs = ("wi_1", "wi_0") if model_spec.config["is_gated_act"] else ("wi",)
    return Family(
        (attention, cross_attention, MLP("*.block.*.layer.*.DenseReluDense", mlp_inputs, "wo"))
    )


BERT = Family(
    (
        Attention(
            "encoder.layer.*.attention",
            {"self.query": "query", "self.key": "kv", "self.value": "kv"},
            "output.dense",
            "self.attention_head_size",
            follows={"self.num_attention_heads": "heads", "self.all_head_size": "width"},
        ),
        MLP("encoder.layer.*", ("intermediate.dense",), "output.dense"),
    )
)

_BART_ATTENTION = Attention("*.layers.*.self_attn", QKV, "out_proj", follows={"num_heads": "heads"})
_BART_CROSS_ATTENTION = replace(_BART_ATTENTION, path="*.layers.*.encoder_attn", optional=True)
_BART_MLP = MLP("*.layers.*", ("fc1",), "fc2")
BART = Family((_BART_ATTENTION, _BART_CROSS_ATTENTION, _BART_MLP))


def create_whisper_family(model_spec: ModelSpec) -> Family:
    # Token timestamps are computed from the weights of the cross-attention's `alignment_heads`.
    cross_attention = replace(_BART_CROSS_ATTENTION, gather_weights=True)
    # Without a decoder, the input embedding is a convolution.
    has_decoder = bool(model_spec.find_modules("decoder"))
    return Family((_BART_ATTENTION, cross_attention, _BART_MLP), split_vocabulary=has_decoder)


_BERT_TYPES = (
    "bert",
    "camembert",
    "data2vec-text",
    "electra",
    "ernie",
    "megatron-bert",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
)
_BART_TYPES = (
    "bart",
    "blenderbot",
    "blenderbot-small",
    "m2m_100",
    "marian",
    "mbart",
    "pegasus",
    "plbart",
)
FAMILIES: dict[str, Declaration] = {
    **dict.fromkeys(_BERT_TYPES, BERT),
    **dict.fromkeys(_BART_TYPES, BART),
    **dict.fromkeys(["t5", "mt5", "umt5"], create_t5_family),
    "whisper": create_whisper_family,
}
