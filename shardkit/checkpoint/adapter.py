"""A PEFT adapter's files, and how they combine with those of its base model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardkit import limits
from shardkit.checkpoint.adapter_config import AdapterConfig, read_adapter_config
from shardkit.checkpoint.auxiliary import PROCESSOR_FILES
from shardkit.checkpoint.file_patterns import (
    CHAT_TEMPLATE_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    match_files,
)
from shardkit.checkpoint.overlay import OverlayStorage
from shardkit.checkpoint.source import ADAPTER_CONFIG_FILE
from shardkit.checkpoint.weight_files import list_tensors
from shardkit.errors import ShardkitError, format_names
from shardkit.storage.base import Storage
from shardkit.tensors.lazy_tensor import LazyTensor

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # In PEFT's order of preference.
_OVERRIDING_FILES = (*TOKENIZER_FILES, *PROCESSOR_FILES, "generation_config.json")
_PROCESSOR_CONFIG_FILE = "processor_config.json"
_PROCESSOR_TEMPLATE_FILE = "chat_template.json"  # Tokenizers neither read nor write it.
# transformers prefers these sections of processor_config.json to the separate files.
_PROCESSOR_SECTIONS_BY_FILE = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}
_TASK_CONFIG_FIELDS = ("id2label", "label2id", "problem_type", "pad_token_id")


@dataclass(frozen=True)
class Adapter:
    storage: Storage
    config: AdapterConfig
    weight_file: str

    @property
    def input_files(self) -> list[str]:
        return [ADAPTER_CONFIG_FILE, self.weight_file]

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        """The tensors by key. Their file is downloaded in full, because every rank rereads it."""
        self.storage.fetch_file(self.weight_file)
        return list_tensors(self.storage, weights_file=self.weight_file)

    def read_task_fields(self) -> dict[str, Any]:
        """Return the labels and the pad token from a config.json saved with the adapter."""
        fields = _read_fields(self.storage, "config.json")
        return {key: fields[key] for key in _TASK_CONFIG_FIELDS if fields.get(key) is not None}

    def is_in(self, storage: Storage) -> bool:
        """Return whether this adapter's directory or repository is also that of `storage`."""
        if ADAPTER_CONFIG_FILE not in storage.sizes:
            return False
        config_path = self.storage.fetch_file(ADAPTER_CONFIG_FILE)
        return config_path.samefile(storage.fetch_file(ADAPTER_CONFIG_FILE))

    def overlay_files(self, base: Storage) -> Storage:
        """Return the files of `base`, with the adapter's own in place of those that it overrides.

        The files of a tokenizer override one another, and so do chat templates, so each group is
        replaced as a whole.
        """
        names = [*self.input_files, *match_files(self.storage.sizes, _OVERRIDING_FILES)]
        hidden_files = set()
        if match_files(names, VOCABULARY_FILES):
            hidden_files = {*match_files(base.sizes, TOKENIZER_FILES)} - {_PROCESSOR_TEMPLATE_FILE}
        if match_files(names, CHAT_TEMPLATE_FILES):
            hidden_files.update(match_files(base.sizes, CHAT_TEMPLATE_FILES))
        if _PROCESSOR_CONFIG_FILE not in names:
            self._check_processor_settings(_read_fields(base, _PROCESSOR_CONFIG_FILE))
        return OverlayStorage(base, dict.fromkeys(names, self.storage), hidden_files)

    def _check_processor_settings(self, base_sections: dict[str, Any]) -> None:
        """Raise if the base's processor_config.json would override a setting of the adapter."""
        for name, section_names in _PROCESSOR_SECTIONS_BY_FILE.items():
            fields = _read_fields(self.storage, name)
            conflicts = {
                key
                for section in map(base_sections.get, section_names)
                if isinstance(section, dict)
                for key in fields.keys() & section.keys()
                if fields[key] != section[key] and not key.endswith(("_type", "_class"))
            }
            if conflicts:
                raise ShardkitError(
                    f"The adapter's {name} differs in {format_names(conflicts)} from the base's "
                    f"{_PROCESSOR_CONFIG_FILE}, which takes precedence. Save the whole processor "
                    f"in {self.storage.uri}, or remove {name} to use the base's settings."
                )


def _read_fields(storage: Storage, name: str) -> dict[str, Any]:
    """Return the fields of the JSON file `name`, or none if it does not exist."""
    return limits.read_config_fields(storage.fetch_file(name)) if name in storage.sizes else {}


def open_adapter(storage: Storage) -> Adapter:
    if ADAPTER_CONFIG_FILE not in storage.sizes:
        raise ShardkitError(
            f"{storage.uri} has no {ADAPTER_CONFIG_FILE}, so it is not a PEFT adapter. "
            "Pass the directory to which PEFT's save_pretrained() wrote."
        )
    config = read_adapter_config(storage)
    for name in _WEIGHT_FILES:
        if name in storage.sizes:
            return Adapter(storage, config, name)
    raise ShardkitError(f"The adapter {storage.uri} has none of {', '.join(_WEIGHT_FILES)}.")
