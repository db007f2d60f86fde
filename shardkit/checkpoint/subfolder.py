"""A checkpoint in a subfolder of a repository or directory."""

from shardkit.checkpoint.file_patterns import LICENSE_FILES, TOKENIZER_FILES, match_files
from shardkit.checkpoint.overlay import OverlayStorage
from shardkit.storage.base import Storage


class SubfolderStorage(OverlayStorage):
    """The files of `subfolder`, plus the tokenizer, license and card of `parent` if it has none."""

    def __init__(self, parent: Storage, subfolder: Storage) -> None:
        inherited: dict[str, Storage] = {}
        for patterns in (TOKENIZER_FILES, LICENSE_FILES, ("readme.md",)):
            if not match_files(subfolder.sizes, patterns):
                inherited |= dict.fromkeys(match_files(parent.sizes, patterns), parent)
        super().__init__(subfolder, inherited)
