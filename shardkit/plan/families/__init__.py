"""The registry that maps a model type to its family."""

from shardkit.plan.families import deepseek, encoders, fused_qkv, gemma, gpt, hybrid, inkling, llama
from shardkit.plan.families.from_tp_plan import UNSUPPORTED_TYPES, create_family_from_tp_plan
from shardkit.plan.families.multimodal import create_multimodal_family
from shardkit.plan.family import Declaration, Family
from shardkit.plan.model_spec import ModelSpec

BUILT_IN_FAMILIES: dict[str, Declaration] = {
    **gpt.FAMILIES,
    **llama.FAMILIES,
    **fused_qkv.FAMILIES,
    **encoders.FAMILIES,
    **deepseek.FAMILIES,
    **gemma.FAMILIES,
    **inkling.FAMILIES,
    **hybrid.FAMILIES,
}
REGISTERED_FAMILIES: dict[str, Declaration] = {}


def get_declarations(*, remote_code: bool) -> dict[str, Declaration]:
    # The built-in declarations describe transformers' classes, not remote code of the same type.
    return REGISTERED_FAMILIES if remote_code else BUILT_IN_FAMILIES | REGISTERED_FAMILIES


def get_family(model_spec: ModelSpec) -> Family:
    """Return the registered or built-in family, or else one from `base_model_tp_plan`."""
    if model_spec.text_model_type and model_spec.model_type not in UNSUPPORTED_TYPES:
        return create_multimodal_family(model_spec, get_family)
    declarations = get_declarations(remote_code=model_spec.remote_code)
    declaration = declarations.get(model_spec.model_type, create_family_from_tp_plan)
    if (
        model_spec.remote_code
        and not model_spec.tp_plan
        and model_spec.model_type not in declarations
    ):
        built_in_hint = "Drop --trust-remote-code to use transformers' own class. Otherwise, "
        raise model_spec.create_mismatch_error(
            "its remote code has no base_model_tp_plan of its own. "
            + (
                f"{built_in_hint}declare"
                if model_spec.model_type in BUILT_IN_FAMILIES
                else "Declare"
            )
            + " a family for it; see docs/models.md"
        )
    return declaration if isinstance(declaration, Family) else declaration(model_spec)
