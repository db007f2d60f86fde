"""Choosing the weights that `--quantize` quantizes."""

from shardkit.checkpoint.tensor_index import TensorIndex
from shardkit.model.family_lookup import find_family
from shardkit.model.introspection import get_tensor_dtypes
from shardkit.model.meta import MetaModel
from shardkit.plan.model_spec import ModelSpec
from shardkit.plan.planner import create_plan
from shardkit.plan.sharding_spec import Split

# A mixer's projections to its step sizes and gates are much narrower than its others.
_MIN_GATE_ASPECT_RATIO = 16


def select_weights(index: TensorIndex, model: MetaModel, dtype: str) -> list[str]:
    """Return the names of the projections and stacked experts that the model's family shards.

    Embeddings, output heads, routers and the encoders of images and audio are thus left out, as
    are tied weights and those that the model keeps in a wider dtype than `dtype`. The plan for one
    rank decides, so that the choice does not depend on the TP size.
    """
    splits = create_plan(model.spec, find_family(model.spec), 1).splits
    tensor_dtypes = get_tensor_dtypes(model.module, dtype)
    tied_names = set(index.ties.values())
    return [
        name
        for name in index.tensors
        if name in splits
        and name not in tied_names
        and tensor_dtypes[name] == dtype
        and _is_projection(model.spec, name, splits[name])
    ]


def _is_projection(model_spec: ModelSpec, name: str, split: Split) -> bool:
    path, _, attribute = name.rpartition(".")
    shape = model_spec.shapes[name]
    if attribute != "weight":
        return len(shape) == 3 and split.role in ("column", "row")
    if model_spec.modules[path].module_type not in ("linear", "conv1d"):
        return False
    if split.role == "mixer":
        return max(shape) < _MIN_GATE_ASPECT_RATIO * min(shape)
    return split.role in ("column", "row")
