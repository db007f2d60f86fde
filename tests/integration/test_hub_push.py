"""Pushing shards to the Hub, with the real client."""

import itertools
import re
import shutil
from contextlib import suppress
from unittest import mock

import pytest
from huggingface_hub import ModelCard

import shardkit
from shardkit import ShardkitError
from shardkit.plan.planner import create_plan
from tests.utils import fake_hub
from tests.utils.fake_hub import TOKEN
from tests.utils.files import edit_weights, flip_byte, get_part_path, read_directory

REPO = "org/shards"
CARD = b"---\r\nlicense: other\r\nlicense_name: '[own](http://x) <b>`'\r\n---\r\n"


def get_published_files(hub, directory="tp2"):
    files = hub.repos[REPO].files
    return {
        name.removeprefix(f"{directory}/"): data
        for name, data in files.items()
        if name.startswith(f"{directory}/")
    }


def test_push_uploads_manifest_files_in_one_private_commit(hub, shards):
    expected = read_directory(shards)
    (shards / ".env").write_text(TOKEN)
    (shards / "rank-00000" / "notes.txt").write_text("user data")
    pushed = shardkit.push(shards, REPO)
    repo = hub.repos[REPO]
    assert get_published_files(hub) == expected
    assert (pushed.folder, pushed.commit) == ("tp2", repo.head)
    assert repo.private and len(repo.commits) == 2 and len(repo.files) == len(expected) + 2
    assert not any(TOKEN.encode() in data for data in repo.files.values())
    shardkit.push(shards, "org/open", public=True)
    assert not hub.repos["org/open"].private


def test_second_push_uploads_nothing(hub, shards):
    first = shardkit.push(shards, REPO)
    hub.uploaded.clear()
    assert shardkit.push(shards, REPO) == first and hub.uploaded == []


def test_corrupt_or_partial_shards_are_not_pushed(hub, shards):
    flip_byte(get_part_path(shards, 1), -1)
    with pytest.raises(ShardkitError, match="checksums"):
        shardkit.push(shards, REPO)
    shutil.rmtree(shards / "rank-00001")
    with pytest.raises(ShardkitError, match="1 of 2 ranks"):
        shardkit.push(shards, REPO)
    assert hub.repos == {}


def test_gitignore_does_not_exclude_files(hub, shards):
    hub.add(REPO, {".gitignore": b"*.safetensors"})
    shardkit.push(shards, REPO)
    assert get_published_files(hub) == read_directory(shards)


def test_push_to_repository_with_checkpoint_is_rejected(hub, shards, source):
    hub.add(REPO, read_directory(source))
    with pytest.raises(ShardkitError, match="already has a model"):
        shardkit.push(shards, REPO)


def test_push_interrupted_at_any_request_preserves_previous_shards(
    hub, checkpoint, make_shards, tmp_path
):
    old, new = (make_shards(checkpoint(name), 2) for name in ("gpt2", "llama"))
    shardkit.push(old, REPO)
    hub.add(REPO, hub.repos[REPO].files | {"tp2/notes.txt": b"user data"})
    original_files = get_published_files(hub)
    for request_limit in itertools.count():
        request_counter = itertools.count()
        hub.fault = lambda *_, request_counter=request_counter, request_limit=request_limit: (
            "drop" if next(request_counter) >= request_limit else None
        )
        with suppress(ShardkitError):
            shardkit.push(new, REPO)
            break
        hub.fault = lambda *_: None
        assert get_published_files(hub) == original_files
        shardkit.verify(
            shardkit.pull(REPO, tmp_path / str(request_limit)), against=checkpoint("gpt2")
        )
        hub.objects = {
            oid: data for oid, data in hub.objects.items() if data in original_files.values()
        }
    print(f"interrupted at each of {request_limit} requests")
    assert request_limit > 8 and get_published_files(hub) == read_directory(new) | {
        "notes.txt": b"user data"
    }


def test_repeated_push_uploads_only_missing_files(hub, shards):
    hub.fault = lambda _, path: 500 if "/commit/" in path else None
    with pytest.raises(ShardkitError, match=re.escape("(500)")):
        shardkit.push(shards, REPO)
    del hub.objects[hub.uploaded[0]]
    hub.fault = lambda *_: None
    hub.uploaded = []
    shardkit.push(shards, REPO)
    assert len(hub.uploaded) == 1


def test_concurrent_commit_is_reported(hub, shards):
    def commit_concurrently(_, path):
        if "/commit/" in path:
            hub.add(REPO, {"other.txt": b""})

    hub.fault = commit_concurrently
    with pytest.raises(ShardkitError, match="another commit was made"):
        shardkit.push(shards, REPO)


def test_tp_sizes_in_one_repository_must_be_one_model(hub, checkpoint, make_shards):
    for tp in (2, 3):
        shardkit.push(make_shards(checkpoint("llama"), tp), REPO)
    other = make_shards(checkpoint("llama"), 2, "float16")
    with pytest.raises(ShardkitError, match="TP 3 shards of another"):
        shardkit.push(other, REPO)
    shardkit.push(other, REPO, drop_other_sizes=True)
    assert (
        get_published_files(hub) == read_directory(other) and get_published_files(hub, "tp3") == {}
    )


def test_changed_projection_is_detected_as_different_model(hub, shards, source, tmp_path):
    shardkit.push(shards, REPO)
    edit_weights(
        source, lambda weights: weights["model.layers.1.self_attn.o_proj.weight"].add_(1e-3)
    )
    shardkit.convert(source, tmp_path / "tuned", 4)
    with pytest.raises(ShardkitError, match="another model"):
        shardkit.push(tmp_path / "tuned", REPO)


@pytest.mark.parametrize("rows", [slice(100, 130), slice(-1, None)])
def test_changed_embedding_rows_are_detected_as_different_model(
    rows, hub, shards, source, tmp_path
):
    shardkit.push(shards, REPO)
    edit_weights(source, lambda weights: weights["model.embed_tokens.weight"][rows].add_(1e-3))
    shardkit.convert(source, tmp_path / "tuned", 4)
    with pytest.raises(ShardkitError, match="another model"):
        shardkit.push(tmp_path / "tuned", REPO)
    assert hub.count_weight_bytes_sent() == 0


@pytest.mark.parametrize("name", ["llama-gqa-tied", "gpt2", "mixtral", "t5"])
def test_tp_sizes_of_one_model_match_without_download(name, hub, checkpoint, make_shards):
    for tp in (3, 1, 2):
        shardkit.push(make_shards(checkpoint(name), tp), REPO)
    assert all(get_published_files(hub, f"tp{tp}") for tp in (1, 2, 3))
    assert hub.count_weight_bytes_sent() == 0


def test_tp_sizes_are_compared_using_published_splits(hub, source, shards, tmp_path):
    def reverse_ranks(*args, **options):
        plan = create_plan(*args, **options)
        splits = {
            name: split.model_copy(update={"ranges": split.ranges[::-1]})
            for name, split in plan.splits.items()
        }
        return plan.model_copy(update={"splits": splits})

    with mock.patch(
        "shardkit.conversion.planner.create_plan", side_effect=reverse_ranks
    ) as planner:
        shardkit.convert(source, tmp_path / "reversed", 3)
    assert planner.called
    shardkit.push(tmp_path / "reversed", REPO)
    assert shardkit.push(shards, REPO).folder == "tp2"


def override_route(monkeypatch, pattern, route):
    monkeypatch.setattr(fake_hub, "ROUTES", [(pattern, route), *fake_hub.ROUTES])


def test_public_is_rejected_for_existing_private_repository(hub, shards, monkeypatch):
    def get_info(handler, repo_id):
        return handler.get_repo_info(repo_id, None) | {"private": hub.repos[repo_id].private}

    override_route(monkeypatch, f"/api/models/({REPO})", get_info)
    hub.add(REPO, {"notes.txt": b"confidential"})
    hub.repos[REPO].private = True
    with pytest.raises(ShardkitError, match=re.escape(f"hf repos settings {REPO} --public")):
        shardkit.push(shards, REPO, public=True)
    assert hub.repos[REPO].private and hub.uploaded == [] and get_published_files(hub) == {}
    hub.repos[REPO].private = False
    shardkit.push(shards, REPO, public=True)
    assert get_published_files(hub) == read_directory(shards)


def test_invalid_card_is_rejected_before_upload(hub, shards, monkeypatch):
    def reject_card(handler):
        assert b"base_model: not a model id" in handler.body
        handler.send_reply(400, b'"base_model" is not valid.')

    override_route(monkeypatch, "/api/validate-yaml", reject_card)
    with pytest.raises(ShardkitError, match=re.escape('"base_model" is not valid.')) as caught:
        shardkit.push(shards, REPO, base_model="not a model id")
    assert "--base-model" in str(caught.value)
    assert hub.uploaded == [] and get_published_files(hub) == {}


def test_push_does_not_overwrite_user_directory(hub, shards):
    hub.add(REPO, {"tp2/config.json": b"user data"})
    with pytest.raises(ShardkitError, match="not shards"):
        shardkit.push(shards, REPO)


def test_model_card_lists_base_model_license_and_tp_sizes(hub, source, tmp_path):
    commit = hub.add("org/model", read_directory(source) | {"README.md": CARD})
    for tp in (2, 3):
        shardkit.convert("org/model", tmp_path / str(tp), tp)
        shardkit.push(tmp_path / str(tp), REPO)
    assert "tp3" not in hub.repos[REPO].files["README.md"].decode()
    shardkit.push(tmp_path / "3", REPO, update_card=True)
    card = ModelCard(hub.repos[REPO].files["README.md"].decode())
    assert (card.data.base_model, card.data.license) == ("org/model", "other")
    assert commit in card.text and f"shardkit.load('{REPO}')" in card.text
    assert card.text.count("| `tp2` |") == 2 and card.text.count("| `tp3` |") == 3
    assert "`[own](http://x) <b>`" in card.text
