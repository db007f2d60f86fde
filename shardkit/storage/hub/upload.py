"""Changing a repository in one commit, so that a reader sees all of the change or none."""

from collections.abc import Collection, Mapping
from pathlib import Path

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    constants,
)

from shardkit.errors import ShardkitError
from shardkit.storage.hub.errors import translate_hub_errors
from shardkit.storage.hub.repository import HubRepository


def open_for_writing(repo_id: str, public: bool) -> HubRepository:
    """Open the repository, creating it if necessary. An existing one keeps its visibility."""
    api = HfApi()
    with translate_hub_errors(repo_id, "create or open"):
        repo_url = api.create_repo(repo_id, private=not public, exist_ok=True)
        # Changing the visibility would also publish the repository's other files and its history.
        if (
            public
            and api.model_info(repo_url.repo_id, timeout=constants.HF_HUB_ETAG_TIMEOUT).private
        ):
            raise ShardkitError(
                f"{repo_url.repo_id} exists and is private, and --public applies only to a new "
                "repository. Omit --public, or first publish all of its files and history with "
                f"`hf repos settings {repo_url.repo_id} --public`."
            )
    return HubRepository(repo_url.repo_id, None)


def create_commit(
    repository: HubRepository,
    add: Mapping[str, Path | bytes],
    delete: Collection[str],
    message: str,
) -> str:
    """Commit the changes and return the commit hash.

    The commit fails if the branch has advanced since `repository` was opened.
    """
    api = HfApi()
    repo_id = repository.id
    with translate_hub_errors(repo_id, "push to"):
        files_to_delete = (
            api.get_paths_info(repo_id, sorted(delete), revision=repository.commit)
            if delete
            else []
        )
        additions = [CommitOperationAdd(name, content) for name, content in add.items()]
        # Otherwise the repository's .gitignore would silently drop files from the commit.
        api.preupload_lfs_files(repo_id, additions, gitignore_content="")
        operations: list[CommitOperation] = [
            *additions,
            *(CommitOperationDelete(file.path) for file in files_to_delete),
        ]
        commit_info = api.create_commit(
            repo_id, operations, commit_message=message, parent_commit=repository.commit
        )
    return commit_info.oid
