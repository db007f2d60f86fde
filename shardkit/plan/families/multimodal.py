"""The family of a multimodal model, which is that of its language model.

The spec of such a model is rooted at the language model, so the family's paths apply unchanged.
Vision and audio encoders and their projectors match no block, and are therefore replicated.
"""

from collections.abc import Callable
from dataclasses import replace

from shardkit.errors import ShardkitError
from shardkit.plan.family import Family
from shardkit.plan.model_spec import ModelSpec


def create_multimodal_family(
    model_spec: ModelSpec, get_text_family: Callable[[ModelSpec], Family]
) -> Family:
    try:
        family = get_text_family(_create_text_spec(model_spec))
    except ShardkitError as error:
        raise ShardkitError(
            f"The language model of {model_spec.model_type} is {model_spec.text_model_type}. "
            f"{error}"
        ) from error
    # The fused kernels replace the decoder layers of a text-only model, and no others.
    return replace(family, kernels=None)


def _create_text_spec(model_spec: ModelSpec) -> ModelSpec:
    """Return the spec without the encoders, whose modules a family could mistake for its own."""
    assert model_spec.text_model_type

    def is_text_path(path: str) -> bool:
        return f"{path}.".startswith((model_spec.prefix, *(f"{p}." for p in model_spec.vocabulary)))

    return replace(
        model_spec,
        model_type=model_spec.text_model_type,
        text_model_type=None,
        modules={path: module for path, module in model_spec.modules.items() if is_text_path(path)},
        shapes={name: shape for name, shape in model_spec.shapes.items() if is_text_path(name)},
    )
