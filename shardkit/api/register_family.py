"""`register_family`: add support for a model type at run time."""

from shardkit.errors import ShardkitError
from shardkit.plan.families import REGISTERED_FAMILIES
from shardkit.plan.family import Declaration, Family


def register_family(model_type: str, family: Declaration) -> None:
    """Register `family`, or a function from a `ModelSpec` to a `Family`, for this process."""
    if not isinstance(family, Family) and not callable(family):
        raise ShardkitError(f"register_family() takes a Family, not a {type(family).__name__}.")
    REGISTERED_FAMILIES[model_type] = family
