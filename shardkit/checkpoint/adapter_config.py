"""The fields of a PEFT adapter_config.json that determine the merged weights."""

import json
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, PositiveInt, ValidationError

from shardkit import limits
from shardkit.checkpoint.source import ADAPTER_CONFIG_FILE, check_not_lfs_pointer
from shardkit.errors import ShardkitError, wrap_errors
from shardkit.storage.base import Storage

MERGE_ADVICE = "Merge it with PEFT's merge_and_unload(), save the result, and convert that."
_NO_MERGE_ADVICE = "Its effect depends on the input, so no set of merged weights reproduces it."
_ADVICE_BY_UNSUPPORTED_FIELD = {
    "alora_invocation_tokens": _NO_MERGE_ADVICE,
    "arrow_config": _NO_MERGE_ADVICE,
    "kasa_config": MERGE_ADVICE,
    "layer_replication": MERGE_ADVICE,
    "monteclora_config": MERGE_ADVICE,
    "trainable_token_indices": MERGE_ADVICE,
    "use_bdlora": MERGE_ADVICE,
    "use_qalora": MERGE_ADVICE,
}
# The others, such as PiSSA and LoftQ, modify the base weights, and the adapter does not store that.
_SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_CLASS_SUFFIX_BY_TASK_TYPE = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(f"({pattern})")
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression") from error
    return pattern


_Pattern = Annotated[str, AfterValidator(_validate_pattern)]


class AdapterConfig(BaseModel):
    """The defaults are PEFT's. Each `path` is a module's or a parameter's name during training."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    base_model_name_or_path: str = ""
    revision: str | None = None
    task_type: str = ""
    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[_Pattern, PositiveInt] = {}
    alpha_pattern: dict[_Pattern, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    target_modules: list[str] | _Pattern = []
    target_parameters: list[str] = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    modules_to_save: list[str] = []

    @property
    def architecture(self) -> str | None:
        """The suffix of the class whose task head the adapter adds to the base model, if any."""
        return _CLASS_SUFFIX_BY_TASK_TYPE.get(self.task_type)

    def get_rank(self, path: str) -> int:
        return _match_pattern(self.rank_pattern, path, self.r)

    def get_scale(self, path: str) -> float:
        alpha = _match_pattern(self.alpha_pattern, path, self.lora_alpha)
        rank = self.get_rank(path)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def is_target_parameter(self, path: str) -> bool:
        return _has_suffix(path, self.target_parameters)

    def requires_module(self, path: str) -> bool:
        """Return whether PEFT certainly adapts the module `path`."""
        if self.exclude_modules or self.layers_to_transform != [] or self.is_in_saved_module(path):
            return False
        if isinstance(self.target_modules, str):
            return bool(re.fullmatch(self.target_modules, path))
        return _has_suffix(path, self.target_modules)

    def is_in_saved_module(self, path: str) -> bool:
        return any(f"{suffix}." in f"{path}." for suffix in self.modules_to_save)


def _has_suffix(path: str, suffixes: list[str]) -> bool:
    return any(f".{path}".endswith(f".{suffix}") for suffix in suffixes)


def _match_pattern[Value](values: Mapping[str, Value], path: str, default: Value) -> Value:
    matches = (value for key, value in values.items() if re.match(rf"(.*\.)?({key})$", path))
    return next(matches, default)


def read_adapter_config(storage: Storage) -> AdapterConfig:
    """Return the config of a LoRA adapter, or raise if it is of a kind that cannot be merged."""
    check_not_lfs_pointer(storage, ADAPTER_CONFIG_FILE)
    data = limits.read_bounded(storage.fetch_file(ADAPTER_CONFIG_FILE), limits.MAX_CONFIG_BYTES)
    context = f"Cannot read the {ADAPTER_CONFIG_FILE} of {storage.uri}"
    with wrap_errors(context, ValueError, TypeError, RecursionError):
        fields = {key: value for key, value in dict(json.loads(data)).items() if value is not None}
    _check_supported(fields, storage.uri)
    try:
        return AdapterConfig.model_validate(fields)
    except ValidationError as error:
        details = error.errors()[-1]
        raise ShardkitError(f"{context}: {details['loc'][0]}: {details['msg']}.") from error


def _check_supported(fields: Mapping[str, Any], uri: str) -> None:
    if (peft_type := fields.get("peft_type")) != "LORA":
        raise ShardkitError(
            f"The {ADAPTER_CONFIG_FILE} of {uri} has peft_type={peft_type}; shardkit merges only "
            "LORA. If PEFT can merge it, convert the saved result of merge_and_unload()."
        )
    for field, advice in _ADVICE_BY_UNSUPPORTED_FIELD.items():
        if fields.get(field):
            raise ShardkitError(
                f"The adapter {uri} sets {field}, which shardkit does not merge. {advice}"
            )
    if (initialization := fields.get("init_lora_weights", True)) not in _SUPPORTED_INITIALIZATIONS:
        raise ShardkitError(
            f"The adapter {uri} has init_lora_weights={initialization}, so it applies to modified "
            f"base weights. {MERGE_ADVICE}"
        )
